"""Data intake, the fitters, the criteria, the search for lam and `Fit`."""

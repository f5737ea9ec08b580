"""The public fitting functions, the steps that they share, and `Fit`."""

"""Choosing lam: the criteria, and the searches for one lam and for several."""

"""Knots, the B-spline recursion, the bases, their penalties and `Spline`."""

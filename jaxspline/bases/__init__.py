"""Knots, the B-spline recursion, the bases, their penalties and `Spline`."""

from jaxspline.bases import projection  # noqa: F401  (it gives curves their `project`)

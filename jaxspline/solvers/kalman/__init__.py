"""The smoothing spline as a two-filter Kalman smoother, in time linear in the number of points."""

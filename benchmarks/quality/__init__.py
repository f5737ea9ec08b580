"""A seeded study of the defaults' error and coverage, beside mgcv."""

"""Piecewise polynomials: find the span, evaluate, differentiate, integrate, sum per span."""

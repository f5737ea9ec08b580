"""The search for free knots."""

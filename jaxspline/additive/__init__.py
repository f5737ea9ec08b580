"""Functions of several inputs: surfaces and additive models."""

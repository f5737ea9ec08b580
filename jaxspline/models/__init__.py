"""Splines as parts of other models: layers, monotone maps and priors."""

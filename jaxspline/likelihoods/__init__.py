"""Losses and families, and the one IRLS loop that fits them all."""

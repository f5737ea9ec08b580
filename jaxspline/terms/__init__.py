"""The terms of a model: their default bases, and unknowns that make their penalties diagonal."""

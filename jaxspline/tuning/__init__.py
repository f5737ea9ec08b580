"""Folds, the validation loss and gradient descent on it."""

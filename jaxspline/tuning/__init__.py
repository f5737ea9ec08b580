"""Folds, the validation loss, and tuning by gradient."""

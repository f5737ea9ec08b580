"""What every floor needs: pytrees, batches, host values and statuses."""

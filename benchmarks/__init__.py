"""Speed beside the fastest peers. Run `python -m benchmarks` from the checkout."""

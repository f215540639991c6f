"""Scripts that measure, compare and launch. Run them from the checkout with `python -m experiments.NAME`."""

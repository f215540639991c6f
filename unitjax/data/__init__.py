"""Files to examples to batches. NumPy only."""

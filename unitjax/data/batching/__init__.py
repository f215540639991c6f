"""From examples to batches: the plan, padding, targets and the Grain pipeline."""

"""The shipped recipes, found by name with `--config=NAME`."""

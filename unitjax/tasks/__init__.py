"""A folder for each task. Importing one gives only its options, and needs no JAX; its `task` module does the work."""

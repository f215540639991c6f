"""Compiled decoding loops, which see a model only as a step function."""

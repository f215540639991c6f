"""Flax NNX modules and losses: arrays in, arrays out."""

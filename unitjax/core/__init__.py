"""Errors, option types, and reading and writing files: what every other part builds on."""

"""Talking to a dialogue model: the session, and the page and the files that feed it."""

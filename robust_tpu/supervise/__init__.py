"""Watching a training command from outside, and restarting it."""

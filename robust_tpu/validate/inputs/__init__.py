"""Trying an input pipeline on the CPU."""

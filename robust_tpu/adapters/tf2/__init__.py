"""Eager TensorFlow 2: its functions, iterators and checkpoints."""

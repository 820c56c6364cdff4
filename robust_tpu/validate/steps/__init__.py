"""check_step: a training step traced and lowered with the user's own TensorFlow or JAX, and never run."""

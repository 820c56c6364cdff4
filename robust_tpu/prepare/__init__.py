"""Building TFDS datasets with progress, and never half-written."""

"""Existing TFRecord files and TFDS splits, as bounded batches that resume at any step."""

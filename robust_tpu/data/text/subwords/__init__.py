"""Text that a tokenizer turns into ids, once, during the scan."""

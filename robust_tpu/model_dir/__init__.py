"""All that reads or writes a model folder."""

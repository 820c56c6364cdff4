"""The child process that builds a dataset."""

"""check_input_fn and check_dataset: dry runs of input pipelines on the CPU."""

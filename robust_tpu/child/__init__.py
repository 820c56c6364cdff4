"""What runs inside a Python under `robust-tpu run` or `guard_all`, apart from the adapters."""

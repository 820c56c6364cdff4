"""Comparisons with peers. Run one from the top folder, as `python -m benchmarks.NAME`."""

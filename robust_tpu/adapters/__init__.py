"""The watchdog fitted to each library: one module or package for each."""

"""The watchdog core. It imports no framework: see `monitor.Adapter`."""

"""The watchdog fitted to plain loops and to each framework."""

"""The mechanisms that every part shares. Nothing here depends on training or on a framework."""

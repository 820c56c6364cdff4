"""The mechanisms that every part shares. Nothing here knows of training or of a framework."""

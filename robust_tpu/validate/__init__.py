"""Offline checks of device names, TPU configurations, meshes and input pipelines."""

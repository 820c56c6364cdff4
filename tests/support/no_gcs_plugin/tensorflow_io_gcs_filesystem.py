"""Stands where TensorFlow's gs:// plugin has no build, so that TensorFlow starts with no gs:// client at all."""

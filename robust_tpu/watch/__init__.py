"""The watchdog, and the hooks that bring it to TensorFlow and Keras."""

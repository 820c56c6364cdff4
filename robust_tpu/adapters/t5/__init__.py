"""Support for T5, seqio and Mesh TensorFlow."""

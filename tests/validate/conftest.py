import pytest


@pytest.fixture
def mtf(monkeypatch):
    """Mesh TensorFlow wants a name that TensorFlow 2.15 moved."""
    import tensorflow as tf
    from absl import flags
    from tensorflow.python.framework import ops

    name = "register_tensor_conversion_function"
    monkeypatch.setattr(ops, name, getattr(tf, name), raising=False)
    import mesh_tensorflow.transformer.utils

    flags.FLAGS.mark_as_parsed()
    return mesh_tensorflow

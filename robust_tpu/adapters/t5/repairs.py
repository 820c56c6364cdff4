"""What T5 0.9.4 and Mesh TensorFlow 0.1.21 need to be imported beside TensorFlow 2.15.

Each repair is made in memory, just before the import that would fail, and only if it would.
"""

from __future__ import annotations

import importlib.util
import sys
from types import ModuleType
from typing import Any

from ...base.imports import before_import
from ...errors import MissingExtraError

_PYTORCH_MODULE = "t5.models.hf_model"


def install() -> None:
    before_import("mesh_tensorflow.tpu_variables", _restore_conversion_function)
    before_import("t5.models", _make_pytorch_optional)


def _restore_conversion_function() -> None:
    """Mesh TensorFlow looks for this function where TensorFlow no longer keeps it."""
    import tensorflow as tf
    from tensorflow.python.framework import ops

    if not hasattr(ops, "register_tensor_conversion_function"):
        ops.register_tensor_conversion_function = tf.register_tensor_conversion_function


def _make_pytorch_optional() -> None:
    """`t5.models` imports its PyTorch model, although T5 does not require PyTorch."""
    if importlib.util.find_spec("torch") is None:
        stand_in: Any = ModuleType(_PYTORCH_MODULE)
        stand_in.HfPyTorchModel = _NeedsPyTorch
        sys.modules.setdefault(_PYTORCH_MODULE, stand_in)


class _NeedsPyTorch:
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise MissingExtraError("t5.models.HfPyTorchModel needs torch, which is not installed: pip install torch")

"""The words for a step's fault: where in the user's code it is, and what to do. Nothing here decides a verdict."""

from __future__ import annotations

import linecache
import re
import traceback
from typing import Any, Iterable

from ...base import failures, stacks
from ...errors import Problem
from ..problems import error

_FRAMEWORK_FILE = re.compile(r"-packages/(tensorflow\w*|keras|tf_keras|jax|jaxlib|flax|optree)/|__autograph_generated_")
_BOLD_ESCAPE = re.compile(r"\[[01]m")

STATIC_SHAPES_FIX = (
    "Keep every shape independent of the data: pad to a fixed size, and mask with a three-argument where."
)
STRINGS_FIX = "Turn strings into numbers in the input pipeline."
_FIXES_BY_OP = {  # By a pattern for the name of an op or a primitive. The first match counts.
    "PyFunc": "Write it with TensorFlow ops, or move it into the input pipeline.",
    "Print|StringFormat|Summary": "Return the value from the step, or from a host_call, and log it on the host.",
    "String|Regex|Unicode|Substr|Decode|Encode|Parse|Table": STRINGS_FIX,
    "SparseSegment|^Segment": "Use tf.gather and tf.math.unsorted_segment_sum, with a fixed number of segments.",
    "Sparse|Ragged": "Use dense tensors of a fixed shape, with tf.gather or tf.matmul and a mask.",
    "^Eig$": "Use tf.linalg.eigh if the matrix is symmetric, or tf.linalg.svd.",
    "Determinant|^Lu$": "Use tf.linalg.cholesky, tf.linalg.qr or tf.linalg.solve.",
    "NonMaxSuppression": "Use tf.image.non_max_suppression_padded.",
    "Resize|ScaleAndTranslate": "Resize with the method 'bilinear' or 'nearest', without antialias.",
    "ImageProjective|CropAndResize": "Transform the images in the input pipeline.",
    "CTC": "Use tf.nn.ctc_loss with dense labels.",
    "Cudnn": "Use the plain layer, with use_cudnn=False.",
    "RandomGamma|RandomPoisson|CandidateSampler": "Draw the samples in the input pipeline.",
    "^(eig|schur)$": "Use jnp.linalg.eigh if the matrix is symmetric, or compute it in jax.pure_callback.",
}


def fix_for_op(op_name: str) -> str:
    """What usually takes the place of an op that a TPU cannot run."""
    for pattern, fix in _FIXES_BY_OP.items():
        if re.search(pattern, op_name):
            return fix
    return "Move it into the input pipeline, or write it with other ops."


def complex128_error(where: str) -> Problem:
    fix = "Cast to complex64, or compute the transform from float32."
    return error("unsupported-dtype", "dtype", "complex128", f"a TPU has no such type{where}", fix)


def location(frames: Iterable[Any]) -> str:
    """The words ", at FILE:LINE (CODE)" for a stack that begins with its outermost frame, or else "".

    They name the user's innermost frame or, in a model that was installed, the innermost outside the frameworks.
    """
    model_frames = [frame for frame in frames if not _is_framework_file(frame.filename)]
    if not model_frames:
        return ""
    user_frames = [frame for frame in model_frames if not stacks.is_library(frame.filename)]
    frame = user_frames[-1] if user_frames else model_frames[-1]
    words = f", at {frame.filename}:{frame.lineno}"
    code = linecache.getline(frame.filename, frame.lineno or 0).strip()
    if code:
        words += f" (`{code}`)"
    return words


def location_of_failure(failure: BaseException) -> str:
    """AutoGraph keeps the user's stack in an attribute. JAX keeps the stack of a failed lowering in the cause."""
    if hasattr(failure, "ag_error_metadata"):
        return location(reversed(failure.ag_error_metadata.translated_stack))
    for link in failures.chain(failure):
        words = location(traceback.extract_tb(link.__traceback__))
        if words:
            return words
    return ""


def summary_of_failure(failure: BaseException) -> str:
    """AutoGraph puts a stack before the message. Keras sets a part of it in bold, and adds the layer's arguments."""
    if not hasattr(failure, "ag_error_metadata"):
        return _BOLD_ESCAPE.sub("", failures.summary_line(failure))
    message = failure.ag_error_metadata.cause_message.partition("Arguments received")[0]
    plain_message = _BOLD_ESCAPE.sub("", failures.printable(message))
    return failures.shorten(plain_message, failures.LINE_LIMIT)


def _is_framework_file(file: str) -> bool:
    """Whether a source file belongs to robust_tpu, to Python or to a framework."""
    if file.startswith(stacks.PACKAGE_FOLDER) or stacks.is_standard(file):
        return True
    return _FRAMEWORK_FILE.search(file) is not None

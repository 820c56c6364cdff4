"""Where in the user's code a fault is, and what usually takes its place. Nothing here decides a verdict."""

from __future__ import annotations

import linecache
import re
import traceback
from typing import Any, Iterable

from ...base import failures, stacks

_FRAMEWORK = re.compile(r"-packages/(tensorflow\w*|keras|tf_keras|jax|jaxlib|flax|optree)/|__autograph_generated_")
_BOLD = re.compile(r"\[[01]m")

STATIC_SHAPES = "Keep every shape independent of the data: pad to a fixed size, and mask with a three-argument where."
WIDE_COMPLEX = "Cast to complex64, or compute the transform from float32."
_GENERAL = "Move it into the input pipeline, or write it with other ops."
_REPLACEMENTS = {  # By a pattern for the name of an op or a primitive. The first match counts.
    "PyFunc": "Write it with TensorFlow ops, or move it into the input pipeline.",
    "Print|StringFormat|Summary": "Return the value from the step, or from a host_call, and log it on the host.",
    "String|Regex|Unicode|Substr|Decode|Encode|Parse|Table": "Turn strings into numbers in the input pipeline.",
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


def replacement(op: str) -> str:
    return next((text for pattern, text in _REPLACEMENTS.items() if re.search(pattern, op)), _GENERAL)


def place(frames: Iterable[Any]) -> str:
    """The words ", at FILE:LINE (CODE)" for a stack that begins with its outermost frame, or else "".

    It is the user's innermost frame or, in a model that was installed, the innermost outside the frameworks.
    """
    outside = [frame for frame in frames if not _is_plumbing(frame.filename)]
    own = [frame for frame in outside if not stacks.is_library(frame.filename)]
    if not outside:
        return ""
    frame = (own or outside)[-1]
    code = linecache.getline(frame.filename, frame.lineno or 0).strip()
    return f", at {frame.filename}:{frame.lineno}" + (f" (`{code}`)" if code else "")


def summary(failure: BaseException) -> str:
    """AutoGraph puts a stack before the message, and Keras sets a part of it in bold."""
    if not hasattr(failure, "ag_error_metadata"):
        return _BOLD.sub("", failures.summary_line(failure))
    message = failures.printable(failure.ag_error_metadata.cause_message.partition("Arguments received")[0])
    return failures.shorten(_BOLD.sub("", message), failures.LINE_LIMIT)


def place_of_failure(failure: BaseException) -> str:
    """AutoGraph keeps the user's stack in an attribute. JAX keeps that of a failed lowering in the cause."""
    if hasattr(failure, "ag_error_metadata"):
        return place(reversed(failure.ag_error_metadata.translated_stack))
    places = (place(traceback.extract_tb(link.__traceback__)) for link in failures.chain(failure))
    return next(filter(None, places), "")


def _is_plumbing(file: str) -> bool:
    return file.startswith(stacks.PACKAGE_FOLDER) or stacks.is_standard(file) or bool(_FRAMEWORK.search(file))

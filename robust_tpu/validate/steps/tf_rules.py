"""The verdicts on a traced TensorFlow step. XLA decides whether it compiles, and its list of kernels says why not."""

from __future__ import annotations

import collections
from typing import Any, Iterable, Iterator

from ...base import error_texts, failures
from ...base.extras import tensorflow
from ...errors import Problem
from .. import tf_internals
from ..problems import error, warning
from . import advice
from .findings import CannotJudge, Findings
from .tf_lowering import Lowering
from .tf_program import Program

# Besides TensorFlow's TPU ops, these have a kernel for the TPU and none, or a narrower one, for the CPU's XLA.
_TPU_KERNELS = frozenset(
    {"CollectiveAssignGroupV2", "CollectiveReduceV2", "InplaceAdd", "InplaceUpdate", "XlaHostCompute"}
    | {"ResizeBilinearGrad", "ResizeNearestNeighborGrad"}
)
# XLA turns these into loops and branches before it looks for kernels.
_CONTROL_FLOW = frozenset({"Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond"})
_LOGGING = frozenset({"Print", "PrintV2", "StringFormat", "Timestamp"})


def judge(roots: Iterable[Any], findings: Findings, cores_per_replica: int = 1) -> None:
    findings.is_traced = True
    program = Program(roots)
    is_partitioned = cores_per_replica == 1 and any(op.type == "XlaSharding" for op in program.ops)
    shares = findings.devices if is_partitioned else cores_per_replica
    with tf_internals.eager_mode():
        not_for_xla = [op for op in program.ops if tf_internals.is_outside_compiled(op) or _is_for_tpu(op)]
        exempt = set(not_for_xla)
        unsupported = [op for op in program.ops if op not in exempt and not _has_kernel(op)]
        findings.state_bytes = _state_bytes(program, not_for_xla + unsupported) // shares
        if any(tf_internals.is_function(program.graph, op.type) for op in unsupported):
            raise CannotJudge("it calls a Defun of TensorFlow 1", "Use tf.function or tf.custom_gradient.")
        if unsupported and _compiles(Lowering(program, not_for_xla)):
            findings.is_lowered = True  # XLA folded them into constants, or dropped them.
            return
        findings.problems += _op_problems(unsupported)
        _check_shapes(Lowering(program, not_for_xla + unsupported), findings)


def _state_bytes(program: Program, elsewhere: list[Any]) -> int:
    """The variables that the device reads or writes. One that looks like a variable of a host's op may stay there."""
    handles = [tensor for tensor in program.inputs if tensor.dtype.name == "resource"]
    on_host = [tf_internals.variable_spec(one) for op in elsewhere for one in op.inputs if one.dtype.name == "resource"]
    specs = [spec for spec in map(tf_internals.variable_spec, handles) if spec is not None and spec not in on_host]
    return sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)


def _is_for_tpu(op: Any) -> bool:
    return op.type in _TPU_KERNELS or tf_internals.is_tpu_op(op.type)


def _has_kernel(op: Any) -> bool:
    """The CPU's XLA has the TPU's dtypes, and complex128."""
    if _has_wide_complex(op):
        return False
    if op.type in _CONTROL_FLOW:
        return True
    return any(all(_meets(op, one) for one in kernel.constraint) for kernel in tf_internals.xla_kernels(op.type))


def _meets(op: Any, constraint: Any) -> bool:
    dtypes = tensorflow().nest.flatten(op.get_attr(constraint.name))
    return all(dtype.as_datatype_enum in constraint.allowed_values.list.type for dtype in dtypes)


def _has_wide_complex(op: Any) -> bool:
    return any(tensor.dtype.name == "complex128" for tensor in (*op.inputs, *op.outputs))


def _compiles(lowering: Lowering) -> bool:
    try:
        return "c128[" not in lowering.hlo()
    except (ValueError, tensorflow().errors.OpError):
        return False


def _check_shapes(lowering: Lowering, findings: Findings) -> None:
    try:
        lowering.hlo()
    except (ValueError, tensorflow().errors.OpError) as failure:
        op = lowering.culprit(str(failure))
        reason = lowering.in_users_words(_first_sentences(failure))
        if op is None or lowering.has_guessed_shapes:
            raise CannotJudge(
                f"XLA could not lower a copy of it: {reason}", "Give each tensor a static shape."
            ) from None
        findings.problems.append(_refusal(op, reason))
    else:
        findings.is_lowered = True


def _first_sentences(failure: Exception) -> str:
    text = str(getattr(failure, "message", failure)).strip().partition("\n")[0]
    return failures.shorten(failures.plain_message(ValueError(text)), failures.LINE_LIMIT)


def _refusal(op: Any, reason: str) -> Problem:
    place = advice.place(op.traceback)
    if error_texts.DATA_DEPENDENT_SHAPE.search(reason):
        return error(
            "dynamic-shape", "op", op.type, f"a shape depends on the data{place}: {reason}", advice.STATIC_SHAPES
        )
    return error(
        "unsupported-op", "op", op.type, f"XLA cannot compile it{place}: {reason}", advice.replacement(op.type)
    )


def _op_problems(ops: list[Any]) -> Iterator[Problem]:
    """One for each line of code. An op that fails only for its dtype is left out if another op explains that."""
    without_kernel = [op for op in ops if not tf_internals.xla_kernels(op.type)]
    causes = [op for op in ops if op in without_kernel or not (without_kernel and _handles_strings(op))]
    by_place = collections.defaultdict(list)
    for op in causes:
        by_place[advice.place(op.traceback)].append(op)
    if len(by_place) > 1:  # An op with no place is usually the gradient of one that has one.
        by_place.pop("", None)
    for place, group in by_place.items():
        op = next((op for op in group if not _only_logs(op)), group[-1])
        yield _op_problem(op, place or f", in {op.name}")  # A Keras layer's name is a part of the op's.


def _op_problem(op: Any, place: str) -> Problem:
    fix = advice.replacement(op.type)
    soft_placement = tf_internals.soft_placement()
    if soft_placement:
        return warning("host-op", "op", op.type, f"soft placement moves it to the host, which is slow{place}", fix)
    if soft_placement is None and _only_logs(op):
        rule = f"it works only under tf.config.set_soft_device_placement(True), which moves it to the host{place}"
        return warning("host-op", "op", op.type, rule, fix)
    if _has_wide_complex(op):
        return error("unsupported-dtype", "dtype", "complex128", f"a TPU has no such type{place}", advice.WIDE_COMPLEX)
    if tf_internals.xla_kernels(op.type):
        dtypes = " and ".join(sorted({tensor.dtype.name for tensor in (*op.inputs, *op.outputs)}))
        fix = advice.replacement("String") if _handles_strings(op) else "Cast to float32 or int32."
        return error("unsupported-dtype", "op", op.type, f"XLA cannot compile it for {dtypes}{place}", fix)
    return error("unsupported-op", "op", op.type, f"XLA cannot compile it{place}", fix)


def _handles_strings(op: Any) -> bool:
    return any(tensor.dtype.name == "string" for tensor in (*op.inputs, *op.outputs))


def _only_logs(op: Any) -> bool:
    return op.type in _LOGGING or "Summary" in op.type

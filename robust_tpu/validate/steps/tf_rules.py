"""The verdicts on a traced TensorFlow step. XLA decides whether it compiles, and its list of kernels says why not."""

from __future__ import annotations

import collections
from typing import Any, Iterable, Iterator

from ...base import error_texts, failures
from ...base.extras import tensorflow
from ...errors import Problem
from .. import tf_internals
from ..problems import error, warning
from . import explanations
from .findings import CannotJudge, Findings
from .tf_lowering import Lowering
from .tf_program import Program, is_resource

# Besides TensorFlow's TPU ops, these have a kernel for the TPU and none, or a narrower one, for the CPU's XLA.
_OPS_WITH_TPU_KERNELS = (
    "CollectiveAssignGroupV2",
    "CollectiveReduceV2",
    "InplaceAdd",
    "InplaceUpdate",
    "ResizeBilinearGrad",
    "ResizeNearestNeighborGrad",
    "XlaHostCompute",
)
# XLA turns these into loops and branches before it looks for kernels.
_CONTROL_FLOW_OPS = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
_LOGGING_OPS = ("Print", "PrintV2", "StringFormat", "Timestamp")


def check_program(roots: Iterable[Any], findings: Findings, cores_per_replica: int = 1) -> None:
    """Check the ops that a replica runs for these `roots`, and count the memory of its variables."""
    findings.is_traced = True
    program = Program(roots)
    is_partitioned = cores_per_replica == 1 and any(op.type == "XlaSharding" for op in program.ops)
    devices_sharing_state = findings.devices if is_partitioned else cores_per_replica
    with tf_internals.eager_mode():
        exempt = []  # These are valid, though the CPU's XLA cannot lower them.
        unsupported = []
        for op in program.ops:
            if tf_internals.is_outside_compiled(op) or _is_for_tpu(op):
                exempt.append(op)
            elif not _has_kernel(op):
                unsupported.append(op)
        findings.state_bytes = _state_bytes(program, exempt + unsupported) // devices_sharing_state
        if any(tf_internals.is_defun(program.graph, op.type) for op in unsupported):
            raise CannotJudge("it calls a Defun of TensorFlow 1", "Use tf.function or tf.custom_gradient.")
        if unsupported and _compiles_for_tpu(Lowering(program, replaced=exempt)):
            findings.is_lowered = True  # XLA has folded the unsupported ops into constants, or dropped them.
            return
        findings.problems += _explain_unsupported_ops(unsupported)
        _check_remaining_ops(Lowering(program, replaced=exempt + unsupported), findings)


def _state_bytes(program: Program, replaced_ops: list[Any]) -> int:
    """The size of the variables that the device reads or writes.

    A variable is left out if it has the shape and dtype of one that a replaced op uses, since it may stay on the host.
    """
    maybe_on_host = []
    for op in replaced_ops:
        maybe_on_host += [tf_internals.variable_spec(tensor) for tensor in op.inputs if is_resource(tensor)]
    specs = [tf_internals.variable_spec(tensor) for tensor in program.inputs if is_resource(tensor)]
    on_device = [spec for spec in specs if spec is not None and spec not in maybe_on_host]
    return sum(spec.shape.num_elements() * spec.dtype.size for spec in on_device)


# Kernels.


def _is_for_tpu(op: Any) -> bool:
    return op.type in _OPS_WITH_TPU_KERNELS or tf_internals.is_tpu_op(op.type)


def _has_kernel(op: Any) -> bool:
    """The CPU's XLA has the TPU's dtypes, and complex128 too."""
    if "complex128" in _dtypes_of(op):
        return False
    if op.type in _CONTROL_FLOW_OPS:
        return True
    return any(_kernel_accepts(kernel, op) for kernel in tf_internals.xla_kernels(op.type))


def _kernel_accepts(kernel: Any, op: Any) -> bool:
    for constraint in kernel.constraint:
        dtypes = tensorflow().nest.flatten(op.get_attr(constraint.name))
        if any(dtype.as_datatype_enum not in constraint.allowed_values.list.type for dtype in dtypes):
            return False
    return True


def _dtypes_of(op: Any) -> set[str]:
    return {tensor.dtype.name for tensor in (*op.inputs, *op.outputs)}


# Lowering.


def _compiles_for_tpu(lowering: Lowering) -> bool:
    try:
        hlo = lowering.lower()
    except (ValueError, tensorflow().errors.OpError):
        return False
    return "c128[" not in hlo  # That is complex128.


def _check_remaining_ops(lowering: Lowering, findings: Findings) -> None:
    """With every op that has no kernel replaced, what XLA still refuses is usually a shape that depends on the data."""
    try:
        lowering.lower()
    except (ValueError, tensorflow().errors.OpError) as failure:
        op = lowering.op_at_fault(str(failure))
        reason = lowering.with_original_names(_first_line(failure))
        if op is None or lowering.has_guessed_shapes:
            fix = "Give each tensor a static shape."
            raise CannotJudge(f"XLA could not lower a copy of it: {reason}", fix) from None
        findings.problems.append(_lowering_error(op, reason))
    else:
        findings.is_lowered = True


def _first_line(failure: Exception) -> str:
    message = str(getattr(failure, "message", failure))
    line = message.strip().partition("\n")[0]
    return failures.shorten(failures.plain_message(ValueError(line)), failures.LINE_LIMIT)


def _lowering_error(op: Any, reason: str) -> Problem:
    where = explanations.location(op.traceback)
    if error_texts.DATA_DEPENDENT_SHAPE.search(reason):
        rule = f"a shape depends on the data{where}: {reason}"
        return error("dynamic-shape", "op", op.type, rule, explanations.STATIC_SHAPES_FIX)
    rule = f"XLA cannot compile it{where}: {reason}"
    return error("unsupported-op", "op", op.type, rule, explanations.fix_for_op(op.type))


# Ops without a kernel.


def _explain_unsupported_ops(ops: list[Any]) -> Iterator[Problem]:
    """One problem for each line of the user's code."""
    ops_by_location = collections.defaultdict(list)
    for op in _without_consequences(ops):
        ops_by_location[explanations.location(op.traceback)].append(op)
    if len(ops_by_location) > 1:  # An op with no location is usually the gradient of an op that has one.
        ops_by_location.pop("", None)
    for where, ops_there in ops_by_location.items():
        op = _most_serious(ops_there)
        yield _explain_op(op, where or f", in {op.name}")  # An op's name includes that of its Keras layer.


def _without_consequences(ops: list[Any]) -> list[Any]:
    """Leave out the ops that fail only for handling strings, if an op that has no kernel at all explains that."""
    if all(tf_internals.xla_kernels(op.type) for op in ops):
        return ops
    return [op for op in ops if not tf_internals.xla_kernels(op.type) or "string" not in _dtypes_of(op)]


def _most_serious(ops: list[Any]) -> Any:
    for op in ops:
        if not _only_logs(op):
            return op
    return ops[-1]


def _explain_op(op: Any, where: str) -> Problem:
    fix = explanations.fix_for_op(op.type)
    soft_placement = tf_internals.soft_placement()
    if soft_placement:
        return warning("host-op", "op", op.type, f"soft placement moves it to the host, which is slow{where}", fix)
    if soft_placement is None and _only_logs(op):
        rule = f"it works only under tf.config.set_soft_device_placement(True), which moves it to the host{where}"
        return warning("host-op", "op", op.type, rule, fix)
    dtypes = _dtypes_of(op)
    if "complex128" in dtypes:
        return explanations.complex128_error(where)
    if not tf_internals.xla_kernels(op.type):
        return error("unsupported-op", "op", op.type, f"XLA cannot compile it{where}", fix)
    rule = f"XLA cannot compile it for {' and '.join(sorted(dtypes))}{where}"
    fix = explanations.STRINGS_FIX if "string" in dtypes else "Cast to float32 or int32."
    return error("unsupported-dtype", "op", op.type, rule, fix)


def _only_logs(op: Any) -> bool:
    return op.type in _LOGGING_OPS or "Summary" in op.type

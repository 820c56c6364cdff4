"""check_step: its arguments, its deadline, and which kind of step it was given."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Iterable, NamedTuple

from ...base import arguments, error_texts, scopes
from ...base.blocking import call_with_deadline
from ...errors import ConfigError, StallError
from ...units import format_seconds
from .. import hardware, tf_internals
from ..problems import conclude_with_cause, error, silenced_codes
from . import estimator_steps, explanations, jax_steps, keras_steps, tf_steps
from .findings import CannotJudge, Findings, StepReport

_FAULTS_OF_THE_MACHINE = (OSError, ImportError, MemoryError)


def check_step(
    step: Any,
    batch: Any,
    *,
    tpu_type: str,
    num_slices: int = 1,
    timeout: float = 300.0,
    ignore: Iterable[str] = (),
) -> StepReport:
    """Refuse a training step that XLA cannot compile, or whose state and inputs exceed a TPU device's memory.

    The step is traced and lowered, and never run. One that passes may still fail on a TPU.

    Args:
        step: A TPUEstimator, a compiled Keras model, a tf.function with one replica's step, or a JAX function.
        batch: One global batch, or its shapes and dtypes, such as `tf.TensorSpec` or `jax.ShapeDtypeStruct`. For a
            function of several arguments, a tuple of them. It is divided over the replicas, unless a JAX function has
            shardings of its own.
        tpu_type: Such as "v3-8" or "v6e-4x4".
        num_slices: The number of TPUs of this type, in multislice.
        timeout: Seconds for the whole check. After them, a warning says that it did not finish.
        ignore: Problem codes to silence.

    Returns:
        A list of the warnings, each of which is also logged. It prints a lower bound for each device's memory, and what
            was not checked. Its `min_bytes` is that bound, or None if it is not known.

    Raises:
        ConfigError: With every error that was found.

    Examples:
        >>> weights = tf.Variable(tf.zeros([512, 512]))
        >>> step = tf.function(lambda inputs: tf.reduce_sum(inputs @ weights))
        >>> robust_tpu.check_step(step, tf.TensorSpec([4096, 512]), tpu_type="v3-8").min_bytes
        2097152
    """
    silenced = silenced_codes(ignore)
    seconds = arguments.seconds("timeout", timeout)
    kind = _kind_of(step)
    system = hardware.likeliest_system(tpu_type)
    if system is None:
        arguments.refuse("tpu_type", tpu_type, "not a TPU type that this library knows", hardware.SPELLING_FIX)
    devices = system.devices * arguments.integer("num_slices", num_slices)

    findings = Findings(_name_of(step), system, devices)
    findings.problems += hardware.type_problems(tpu_type, tensorflow=kind.needs_tensorflow)
    failure = _run_check(lambda: kind.check(step, batch, findings), findings, seconds)
    warnings = conclude_with_cause([*findings.problems, *findings.memory_problems()], silenced, failure)
    return StepReport(warnings, findings)


class _StepKind(NamedTuple):
    check: Callable[[Any, Any, Findings], None]  # It takes the step and the batch, and adds to the findings.
    needs_tensorflow: bool  # On the TPU.


def _kind_of(step: Any) -> _StepKind:
    if tf_internals.is_tpu_estimator(step):
        return _StepKind(estimator_steps.check_estimator, needs_tensorflow=True)
    if _is_instance(step, "keras", "Model") or _is_instance(step, "tf_keras", "Model"):
        return _StepKind(keras_steps.check_model, needs_tensorflow=keras_steps.backend_of(step) == "tensorflow")
    if hasattr(_without_partials(step), "get_concrete_function"):
        return _StepKind(tf_steps.check_function, needs_tensorflow=True)
    if not callable(step) or "jax" not in sys.modules or _is_instance(step, "torch.nn", "Module"):
        fix = "Pass a TPUEstimator, a compiled Keras model, a tf.function or a JAX function."
        arguments.refuse("step", _name_of(step), "not a kind of step that can be checked", fix)
    return _StepKind(jax_steps.check_function, needs_tensorflow=False)


def _run_check(check: Callable[[], None], findings: Findings, seconds: float) -> Exception | None:
    """Call `check` under the deadline, and record why it ended early if it did. Returns what the step raised."""
    try:
        call_with_deadline(scopes.carry(check), seconds, phase="step check")
    except StallError:
        findings.add_not_checked(f"the check did not finish within {format_seconds(seconds)}", "Raise timeout.")
    except CannotJudge as obstacle:
        findings.add_not_checked(f"it cannot be judged: {obstacle.reason}", obstacle.fix)
    except ConfigError as refusal:
        if refusal.problems[0].code == "bad-argument":
            raise
        findings.problems += refusal.problems
    except Exception as failure:
        _record_failure(failure, findings)
        return failure
    return None


def _record_failure(failure: Exception, findings: Findings) -> None:
    summary = explanations.summary_of_failure(failure)
    where = explanations.location_of_failure(failure)
    if findings.is_traced or _is_due_to_environment(failure):
        rule = f"it cannot be judged, as it needs something that this check lacks{where}: {summary}"
        findings.add_not_checked(rule, "Check it where its files and devices are, or leave that part out.")
    elif jax_steps.needs_concrete_value(failure):
        rule = f"a shape or a branch depends on the data{where}: {summary}"
        findings.problems.append(error("dynamic-shape", "step", findings.name, rule, explanations.STATIC_SHAPES_FIX))
    else:
        rule = f"it fails for this batch{where}: {summary}"
        findings.problems.append(error("step-failed", "step", findings.name, rule, findings.fix_of_failure))


def _is_due_to_environment(failure: Exception) -> bool:
    """Whether the step may well work where its files, packages and devices are."""
    if isinstance(failure, _FAULTS_OF_THE_MACHINE) or _is_instance(failure, "tensorflow.errors", "OpError"):
        return True
    return error_texts.NEEDS_DEVICES.search(str(failure)) is not None


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """This imports nothing: if the module is not loaded, there is no instance of its class."""
    cls = getattr(sys.modules.get(module), class_name, None)
    return cls is not None and isinstance(value, cls)


def _without_partials(step: Any) -> Any:
    while isinstance(step, functools.partial):
        step = step.func
    return step


def _name_of(step: Any) -> str:
    function = _without_partials(step)
    return getattr(function, "__name__", type(function).__name__)

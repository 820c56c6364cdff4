"""check_step: its arguments, its deadline, and which kind of step it was given."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Iterable

from ...base import arguments, error_texts, scopes
from ...base.blocking import call_with_deadline
from ...errors import ConfigError, StallError
from ...units import format_seconds
from .. import hardware, tf_internals
from ..problems import conclude, error, silenced_codes
from . import advice, estimator_steps, jax_steps, keras_steps, tf_steps
from .findings import CannotJudge, Findings, StepReport

_Judge = Callable[[Any, Any, Findings], None]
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
    silenced, seconds = silenced_codes(ignore), arguments.seconds("timeout", timeout)
    judge, needs_tensorflow = _kind(step)
    system = _system(tpu_type)
    findings = Findings(_name(step), system, system.devices * arguments.integer("num_slices", num_slices))
    findings.problems += hardware.type_problems(tpu_type, tensorflow=needs_tensorflow)
    failure = _attempt(lambda: judge(step, batch, findings), findings, seconds)
    try:
        return StepReport(conclude([*findings.problems, *findings.memory_problems()], silenced), findings)
    except ConfigError as refusal:
        raise refusal from failure


def _system(tpu_type: str) -> hardware.System:
    """Of a type's readings, the likeliest has the fewest devices and the most memory on each."""
    systems = hardware.systems(tpu_type)
    if not systems:
        arguments.refuse("tpu_type", tpu_type, "not a TPU type that this library knows", hardware.SPELLING)
    return systems[0]


def _kind(step: Any) -> tuple[_Judge, bool]:
    """The function that judges the step, and whether the step needs TensorFlow on the TPU."""
    if tf_internals.is_tpu_estimator(step):
        return estimator_steps.judge, True
    if any(_is_instance(step, package, "Model") for package in ("keras", "tf_keras")):
        return keras_steps.judge, keras_steps.backend(step) == "tensorflow"
    if hasattr(_unbound(step), "get_concrete_function"):
        return tf_steps.judge_function, True
    if not callable(step) or "jax" not in sys.modules or _is_instance(step, "torch.nn", "Module"):
        fix = "Pass a TPUEstimator, a compiled Keras model, a tf.function or a JAX function."
        arguments.refuse("step", _name(step), "not a kind of step that can be checked", fix)
    return jax_steps.judge_function, False


def _attempt(judge: Callable[[], None], findings: Findings, seconds: float) -> Exception | None:
    """Call `judge` under the deadline, and record why it ended early if it did. Return what the step raised."""
    try:
        call_with_deadline(scopes.carry(judge), seconds, phase="step check")
    except StallError:
        findings.skip(f"the check did not finish within {format_seconds(seconds)}", "Raise timeout.")
    except CannotJudge as reason:
        findings.skip(f"it cannot be judged: {reason.args[0]}", reason.args[1])
    except ConfigError as refusal:
        if refusal.problems[0].code == "bad-argument":
            raise
        findings.problems += refusal.problems
    except Exception as failure:
        _explain(failure, findings)
        return failure
    return None


def _explain(failure: Exception, findings: Findings) -> None:
    summary, place = advice.summary(failure), advice.place_of_failure(failure)
    needs_more = isinstance(failure, _FAULTS_OF_THE_MACHINE) or _is_instance(failure, "tensorflow.errors", "OpError")
    if findings.is_traced or needs_more or error_texts.NEEDS_DEVICES.search(str(failure)):
        reason = f"it cannot be judged, as it needs something that this check lacks{place}: {summary}"
        findings.skip(reason, "Check it where its files and devices are, or leave that part out.")
    elif jax_steps.needs_concrete_value(failure):
        rule = f"a shape or a branch depends on the data{place}"
        findings.problems.append(
            error("dynamic-shape", "step", findings.name, f"{rule}: {summary}", advice.STATIC_SHAPES)
        )
    else:
        rule = f"it fails for this batch{place}: {summary}"
        findings.problems.append(error("step-failed", "step", findings.name, rule, findings.fix_of_failure))


def _is_instance(value: Any, package: str, name: str) -> bool:
    """It imports nothing: an instance shows that its package is loaded."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def _unbound(step: Any) -> Any:
    return _unbound(step.func) if isinstance(step, functools.partial) else step


def _name(step: Any) -> str:
    return getattr(_unbound(step), "__name__", type(_unbound(step)).__name__)

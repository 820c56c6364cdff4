"""Hooks for Estimator, TPUEstimator and MonitoredTrainingSession."""

from __future__ import annotations

from typing import Any

from ...base import arguments
from ...base.storage import PathLike
from ...errors import ConfigError, Problem
from ...watch.monitor import Monitor
from ...watch.options import GRACE, REPORT_EVERY, STARTUP_TIMEOUT, STEP_TIMEOUT, OnStall, Options, StepTimeout
from . import tf_internals
from .session import SessionWatch
from .tf_internals import tf

_Hook: Any = tf.train.SessionRunHook

_HEAVY_OP_PREFIXES = ("MatMul", "BatchMatMul", "Conv", "Einsum")  # The ops that should run on an accelerator.
_FIX_FOR_ABSENT_DEVICE = {
    "GPU": (
        "Check the driver (nvidia-smi), CUDA_VISIBLE_DEVICES, and TensorFlow's log for CUDA libraries that it could "
        "not load."
    ),
    "TPU": "Point the RunConfig's master or cluster at the TPU, and pass use_tpu=True.",
}
_FIX_FOR_UNUSED_DEVICE = {
    "GPU": "Remove the tf.device('/cpu:0') around the model.",
    "TPU": "Pass use_tpu=True.",
}


class StallHook(_Hook):
    """A hook that makes train, evaluate or predict raise a StallError instead of hanging.

    It watches a session from its creation to its close, and can be reused. Only `guard` watches what comes before the
    session, such as `input_fn`.

    Args:
        step_timeout: Seconds allowed between two steps, or "auto", as for `Watchdog`.
        startup_timeout: Seconds allowed until the first step is done.
        grace: Seconds after a deadline until the process exits, if no error could be raised. None turns that off.
        report_every: Seconds between the log lines about a slow run or a long wait.
        model_dir: Where the stall report is saved. By default the estimator's.
        on_stall: Called with the report, on another thread.

    Raises:
        ConfigError: An argument is invalid.
        StallError: From the estimator's call, when a deadline passes.

    Examples:
        >>> hook = robust_tpu.StallHook(step_timeout=600)
        >>> estimator = estimator.train(input_fn, hooks=[hook], max_steps=10)
    """

    def __init__(
        self,
        step_timeout: StepTimeout = STEP_TIMEOUT,
        startup_timeout: float = STARTUP_TIMEOUT,
        *,
        grace: float | None = GRACE,
        report_every: float = REPORT_EVERY,
        model_dir: PathLike | None = None,
        on_stall: OnStall | None = None,
    ) -> None:
        self._options = Options.pick_from(locals())

    def begin(self) -> None:
        context = tf_internals.find_session_context()
        stall_hooks = [hook for hook in context.hooks if isinstance(hook, StallHook)]
        guard_hooks = [hook for hook in stall_hooks if isinstance(hook, GuardHook)]
        user_hooks = [hook for hook in stall_hooks if not isinstance(hook, GuardHook)]

        # A session is watched once. A user's own hook overrides guard's settings, but shares guard's monitor.
        chosen = user_hooks[0] if user_hooks else self
        guard_monitor = None
        if guard_hooks:
            guard_monitor = guard_hooks[0].monitor
            if chosen not in guard_hooks:
                guard_monitor.automatic = False
        if not tf_internals.is_watched(context.session):
            SessionWatch(context, chosen._options, guard_monitor).install()


class GuardHook(StallHook):
    """The StallHook that `guard` adds to one call. A nested guard finds it among the call's hooks."""

    def __init__(self, monitor: Monitor) -> None:
        self._options = monitor.options
        self.monitor = monitor
        self.ignore = monitor.options.ignore
        self.has_begun = False

    def begin(self) -> None:
        self.has_begun = True
        super().begin()


class RequireDeviceHook(_Hook):
    """A hook that stops a job before its first step if it would run on the CPU.

    Args:
        device_type: "GPU" or "TPU".

    Raises:
        ConfigError: The session has no such device, or the graph does not use it. The message lists the devices found.

    Examples:
        >>> try:
        ...     estimator.train(input_fn, hooks=[robust_tpu.RequireDeviceHook("TPU")], steps=1)
        ... except robust_tpu.ConfigError as error:
        ...     print(error.problems[0].code)
        missing-device
    """

    def __init__(self, device_type: str) -> None:
        self._type = arguments.device_type("device_type", device_type)

    def after_create_session(self, session: Any, coord: Any) -> None:
        devices = session.list_devices()
        found = "the devices found are " + ", ".join(device.name for device in devices)
        if not any(device.device_type == self._type for device in devices):
            rule = f"the session has no {self._type}, so the job would run on the CPU; {found}"
            raise self._error(rule, _FIX_FOR_ABSENT_DEVICE[self._type])
        if not self._is_used_by(session.graph.get_operations()):
            rule = f"the graph does not use the {self._type}, so it would run on the CPU; {found}"
            raise self._error(rule, _FIX_FOR_UNUSED_DEVICE[self._type])

    def _is_used_by(self, ops: list[Any]) -> bool:
        if self._type == "TPU":  # TensorFlow places no op on a TPU by default.
            return any(_is_tpu_op(op) for op in ops)
        heavy_ops = [op for op in ops if op.type.startswith(_HEAVY_OP_PREFIXES)]
        if not heavy_ops:
            return True
        return any("CPU:" not in op.device.upper() for op in heavy_ops)

    def _error(self, rule: str, fix: str) -> ConfigError:
        return ConfigError([Problem("missing-device", "require_device", self._type, rule, fix)])


def _is_tpu_op(op: Any) -> bool:
    device = op.device.upper().partition("DEVICE:")[2]  # The job's name, which comes before, may contain "tpu" too.
    return op.type.startswith("TPU") or "TPU" in device

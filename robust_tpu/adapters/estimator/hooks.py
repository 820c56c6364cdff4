"""Hooks for Estimator, TPUEstimator and MonitoredTrainingSession."""

from __future__ import annotations

from typing import Any

from ...base import arguments
from ...base.storage import PathLike
from ...errors import ConfigError, Problem
from ...watch.monitor import Monitor
from ...watch.options import GRACE, REPORT_EVERY, STARTUP_TIMEOUT, STEP_TIMEOUT, OnStall, Options, StepTimeout
from . import tf_internals, workers
from .session import SessionWatch
from .tf_internals import tf

_Hook: Any = tf.train.SessionRunHook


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
        self._options = Options.of(locals())

    def begin(self) -> None:
        origin = tf_internals.find_origin()
        ours = [hook for hook in origin.hooks if isinstance(hook, StallHook)]
        # A session is watched once. A user's own hook overrides the settings of guard's, but shares its monitor.
        guards = [hook for hook in ours if isinstance(hook, GuardHook)]
        chosen = next((hook for hook in ours if hook not in guards), self)
        if guards and chosen not in guards:
            guards[0].monitor.automatic = False
        if not tf_internals.is_watched(origin.session):
            SessionWatch(origin, chosen._options, guards[0].monitor if guards else None)


class GuardHook(StallHook):
    """The StallHook that `guard` adds to one call. A guard further in finds it among the hooks."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self._options, self.ignore = monitor, monitor.options, monitor.options.ignore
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
        found = f"the devices found are {', '.join(device.name for device in devices)}"
        if not any(device.device_type == self._type for device in devices):
            self._refuse(f"the session has no {self._type}, so the job would run on the CPU; {found}", present=False)
        if not self._is_used_by(session.graph.get_operations()):
            self._refuse(f"the graph does not use the {self._type}, so it would run on the CPU; {found}", present=True)

    def _is_used_by(self, ops: list[Any]) -> bool:
        if self._type == "TPU":  # Nothing goes there by default.
            return any(op.type.startswith("TPU") or "TPU" in op.device.upper().partition("DEVICE:")[2] for op in ops)
        heavy = workers.heavy_ops(ops)
        return not heavy or any("CPU:" not in op.device.upper() for op in heavy)

    def _refuse(self, rule: str, present: bool) -> None:
        fix = {
            ("GPU", False): "Check the driver (nvidia-smi), CUDA_VISIBLE_DEVICES, and TensorFlow's log for CUDA "
            "libraries that it could not load.",
            ("GPU", True): "Remove the tf.device('/cpu:0') around the model.",
            ("TPU", False): "Point the RunConfig's master or cluster at the TPU, and pass use_tpu=True.",
            ("TPU", True): "Pass use_tpu=True.",
        }[self._type, present]
        raise ConfigError([Problem("missing-device", "require_device", self._type, rule, fix)])

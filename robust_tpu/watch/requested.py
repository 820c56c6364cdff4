"""What `guard_all` or `robust-tpu run` asked of this process, and which of its checks are still to be made."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from typing import Iterable, Sequence

from ..base import heartbeat
from ..errors import ConfigError, Problem
from ..model_dir import reports
from .options import Options

# The options that ask for a check, each with the reason why that check may never be made.
_WHY_UNCHECKED = {
    "require_device": "no Estimator, Keras fit, JAX function or tf.function that updates a variable has run",
    "tpu_type": "it applies to a TPUEstimator, and none has run",
    "stop_on_nan": "no loss has been seen. Pass it to robust_tpu.beat(step, loss=loss)",
}
_TRAINING_NAME = re.compile("train|step|update")
_EVALUATION_NAME = re.compile("eval|test|valid|predict")

options: Options | None = None  # None until `guard_all` or the supervisor asks for a watchdog.
unchecked: set[str] = set()  # The options whose checks were asked for, and have not been made yet.
uses_sessions = False  # The program has imported Estimator, or was seen in a session, whose runs are not observed.
all_adapters_installed = True  # False if an adapter could not be installed.

_warned_unchecked: set[str] = set()
_announced_losses: set[str] = set()
_supervisor_stops_on_nan = False  # If so, the supervisor says which loss is watched, or that none is.
_original_pid = os.getpid()


def add(new: Options, defaulted: Iterable[str] = ()) -> None:
    """Take the options of `guard_all` or of the supervisor. `defaulted` names those that the caller did not pass.

    A later call replaces only the options that it passes, and adds to the checks. `options` stays the same object.
    """
    global options, _supervisor_stops_on_nan
    if options is None and reports.supervised_dir:
        _supervisor_stops_on_nan = new.stop_on_nan
    unchecked.update(name for name in _WHY_UNCHECKED if getattr(new, name))
    if _supervisor_stops_on_nan:
        unchecked.discard("stop_on_nan")
    if options is None:
        options = dataclasses.replace(new)
    else:
        _merge_into(options, new, defaulted)


def _merge_into(current: Options, new: Options, defaulted: Iterable[str]) -> None:
    all_ignored = [*current.ignore, *new.ignore]
    for name, value in vars(new).items():
        if name in defaulted:
            continue
        if value or name == "grace":  # `grace=None` turns it off. Any other empty value means "not passed".
            setattr(current, name, value)
    current.ignore = all_ignored
    if "step_timeout" not in defaulted:
        current.learns_deadlines = new.learns_deadlines


def is_worker_process() -> bool:
    """Whether the script has started this process, as a data loader does."""
    multiprocessing = sys.modules.get("multiprocessing")
    is_spawned = multiprocessing is not None and multiprocessing.current_process().name != "MainProcess"
    is_forked = os.getpid() != _original_pid
    return is_spawned or is_forked


def is_training_step(function_name: str) -> bool:
    return _TRAINING_NAME.search(function_name) is not None and not is_evaluation(function_name)


def is_evaluation(function_name: str) -> bool:
    return _EVALUATION_NAME.search(function_name) is not None


def announce_loss(loss: str) -> None:
    """Say once that a value is checked for NaN. `loss` completes "--stop-on-nan watches ..."."""
    if loss in _announced_losses and "stop_on_nan" not in unchecked:
        return
    _announced_losses.add(loss)
    unchecked.discard("stop_on_nan")
    heartbeat.report_lifecycle(loss=loss)
    if options is not None and options.stop_on_nan and not _supervisor_stops_on_nan:
        from ..base.output import log  # Importing logging takes a while.

        log.warning("stop_on_nan watches %s.", loss)


def check_device(library: str, found: Sequence[str], fix: str) -> None:
    """Raise a ConfigError unless the required device is among the types that the library has `found`."""
    required = None if options is None else options.require_device
    if required and required not in found:
        rule = f"{library} has no {required}, so the job would run on the {' or '.join(found)}"
        raise ConfigError([Problem("missing-device", "require_device", required, rule, fix)])
    unchecked.discard("require_device")


def take_unchecked_warnings() -> list[str]:
    """A warning for each check that has not been made. No warning is returned twice."""
    names = sorted(unchecked - _warned_unchecked)
    _warned_unchecked.update(names)
    warnings = []
    for name in names:
        flag = "--" + name.replace("_", "-")
        warnings.append(f"{name} ({flag}) was not checked: {_WHY_UNCHECKED[name]}.")
    return warnings

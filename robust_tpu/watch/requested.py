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

_WHY_UNCHECKED = {
    "require_device": "no Estimator, Keras fit, JAX function or tf.function that updates a variable has run",
    "tpu_type": "it applies to a TPUEstimator, and none has run",
    "stop_on_nan": "no loss has been seen. Pass it to robust_tpu.beat(step, loss=loss)",
}
_TRAINS, _EVALUATES = re.compile("train|step|update"), re.compile("eval|test|valid|predict")

options: Options | None = None
unchecked: set[str] = set()
uses_sessions = False  # The program has imported Estimator, or was seen in a session, whose runs are not observed.
all_adapters_installed = True  # False if an adapter could not be installed.
_said: set[str] = set()
_losses: set[str] = set()  # Those that have been announced.
_supervisor_stops_on_nan = False  # Then the supervisor says which loss is watched, or that none is.
_pid = os.getpid()


def add(new: Options, defaulted: Iterable[str] = ()) -> None:
    """A later call replaces the options that it names, and adds to the checks. `options` stays the same object."""
    global options, _supervisor_stops_on_nan
    if options is None and reports.supervised_dir:
        _supervisor_stops_on_nan = new.stop_on_nan
    unchecked.update(name for name in _WHY_UNCHECKED if getattr(new, name))
    if _supervisor_stops_on_nan:
        unchecked.discard("stop_on_nan")
    if options is None:
        options = dataclasses.replace(new)
        return
    ignore = [*options.ignore, *new.ignore]
    for name, value in vars(new).items():
        if name not in defaulted and (value or name == "grace"):  # Only there does None mean "off".
            setattr(options, name, value)
    options.ignore = ignore
    if "step_timeout" not in defaulted:
        options.learns_deadlines = new.learns_deadlines


def is_worker_process() -> bool:
    """Whether the script has started this process, as a data loader does."""
    multiprocessing = sys.modules.get("multiprocessing")
    is_spawned = multiprocessing is not None and multiprocessing.current_process().name != "MainProcess"
    return is_spawned or os.getpid() != _pid


def is_training_step(function_name: str) -> bool:
    return _TRAINS.search(function_name) is not None and not is_evaluation(function_name)


def is_evaluation(function_name: str) -> bool:
    return _EVALUATES.search(function_name) is not None


def announce_loss(loss: str) -> None:
    """Say once that a value is checked for NaN. `loss` completes "--stop-on-nan watches ..."."""
    if loss in _losses and "stop_on_nan" not in unchecked:
        return
    _losses.add(loss)
    unchecked.discard("stop_on_nan")
    heartbeat.report_lifecycle(loss=loss)
    if options is not None and options.stop_on_nan and not _supervisor_stops_on_nan:
        from ..base.output import log  # Importing logging takes a while.

        log.warning("stop_on_nan watches %s.", loss)


def check_device(library: str, found: Sequence[str], fix: str) -> None:
    """Raise a ConfigError unless the required device is among the types that the library has `found`."""
    if options is not None and options.require_device and options.require_device not in found:
        rule = f"{library} has no {options.require_device}, so the job would run on the {' or '.join(found)}"
        raise ConfigError([Problem("missing-device", "require_device", options.require_device, rule, fix)])
    unchecked.discard("require_device")


def new_warnings() -> list[str]:
    """One for each check that has not been made, once."""
    names = sorted(unchecked - _said)
    _said.update(names)
    return [f"{name} (--{name.replace('_', '-')}) was not checked: {_WHY_UNCHECKED[name]}." for name in names]

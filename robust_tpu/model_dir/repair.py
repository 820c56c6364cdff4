"""Making a job resume from its newest complete checkpoint. Nothing is ever deleted."""

from __future__ import annotations

import functools
import heapq
import posixpath
from typing import Callable, NamedTuple

from ..base import storage
from ..base.output import log
from . import checkpoint_index, checkpoints, integrity, set_aside
from .folder import MAX_STATE_FILE_BYTES, ModelFolder
from .layouts import Saved
from .status import HostStatus
from .writers import find_writer

_MAX_CHECKED = 20  # A folder may hold many runs. Only the series and state files that were written last are checked.


class Damage(NamedTuple):
    """A newest checkpoint that is incomplete."""

    fault: str  # What is wrong. It names the file.
    prefixes: tuple[str, ...]  # Of the paths of the damaged files.
    skip: Callable[[], None] | None  # Makes the job resume from an older checkpoint. None if no older one is complete.
    manual_fix: str


class Repairs(NamedTuple):
    made: bool
    left: list[str]  # A sentence about each damaged checkpoint that is still in place.


def repair(folder: ModelFolder, own: HostStatus, may_proceed: Callable[[], bool] = lambda: True) -> Repairs:
    """Skip the newest checkpoints of the last refresh if they are truncated, and nothing is writing them."""
    made = False
    left = []
    for damage in _find_damage(folder):
        if damage.skip is None:
            left.append(
                f"The newest checkpoint looks damaged ({damage.fault}), and there is no complete one before it. "
                f"If the command cannot read it, restore it, or {damage.manual_fix} to train from the start."
            )
            continue
        writer = find_writer(folder, damage.prefixes, own)
        if writer is not None:
            left.append(f"The newest checkpoint is incomplete ({damage.fault}), and stays in place, as {writer}.")
        elif may_proceed():
            damage.skip()
            made = True
    return Repairs(made, left)


def _find_damage(folder: ModelFolder) -> list[Damage]:
    state_files = [path for path in folder.listing if _is_state_file(folder, path)]
    latest_state_files = heapq.nlargest(_MAX_CHECKED, state_files, key=lambda path: folder.listing[path].written)
    latest_series = heapq.nlargest(_MAX_CHECKED, folder.series.values(), key=lambda members: members[-1].written)
    found = [_check_state_file(folder, path) for path in latest_state_files]
    found += [_check_series(folder, members) for members in latest_series]
    return [damage for damage in found if damage is not None]


# Keras and Orbax resume from the highest number, so a truncated checkpoint must be moved away.


def _check_series(folder: ModelFolder, members: list[Saved]) -> Damage | None:
    faults: dict[str, str] = {}  # By name, the newest first.
    skip = None
    for saved in reversed(members):
        result = integrity.check(folder.path, saved.name, folder.listing)
        if result.fault is None:
            if result.is_known_format and saved.number is not None:
                skip = functools.partial(_move_away, folder, faults, saved.name)
            break
        faults[saved.name] = result.fault
    if not faults:
        return None
    newest_fault = faults[members[-1].name]
    return Damage(newest_fault, tuple(faults), skip, manual_fix="move it away")


def _move_away(folder: ModelFolder, faults: dict[str, str], older: str) -> None:
    place = set_aside.new_place(folder)
    for name, fault in faults.items():
        target = f"{place}/{name}.truncated"
        set_aside.move(folder.path, name, target)
        log.warning("The newest checkpoint is damaged: %s. Moved it to %s, to resume from %s.", fault, target, older)


# TensorFlow resumes from the checkpoint that its state file names, so that file must be rewritten.


def _is_state_file(folder: ModelFolder, path: str) -> bool:
    if path.rpartition("/")[2] != checkpoints.STATE_FILE:
        return False
    return folder.listing[path].size <= MAX_STATE_FILE_BYTES and set_aside.FOLDER not in path


def _check_state_file(folder: ModelFolder, state_file: str) -> Damage | None:
    subfolder = posixpath.dirname(state_file)
    model_dir = storage.join(folder.path, subfolder).rstrip("/")
    state = checkpoints.read_state(model_dir)
    if state is None:
        return None
    latest = checkpoints.state_field(state, checkpoints.LATEST_FIELD)
    if latest and checkpoints.ends_with_complete_line(state):
        fault = _fault_of(model_dir, latest[0])
        listed = checkpoints.state_field(state, checkpoints.ALL_FIELD)
    else:  # TensorFlow would ignore such a file, and train from the start.
        fault = "the file 'checkpoint' is truncated"
        listed = []
    if fault is None:
        return None

    usable = _up_to_last_complete(model_dir, listed)
    if usable:
        timestamps = checkpoints.timestamp_lines(state, len(usable))
    else:  # The folder may hold checkpoints that the state file does not list.
        usable = _up_to_last_complete(model_dir, checkpoints.names_with_index(folder.listing, subfolder))
        timestamps = []
    if not usable and not latest:  # The command's file of that name is not TensorFlow's.
        return None

    skip = None
    if usable:
        skip = functools.partial(_rewrite_state_file, model_dir, state, usable, timestamps, fault)
    damaged = [posixpath.join(subfolder, posixpath.basename(name)) for name in latest]
    return Damage(fault, (state_file, *damaged), skip, manual_fix="move the file 'checkpoint' away")


def _up_to_last_complete(model_dir: str, names: list[str]) -> list[str]:
    while names and _fault_of(model_dir, names[-1]):
        names = names[:-1]
    return names


def _fault_of(model_dir: str, name: str) -> str | None:
    return checkpoint_index.damage(checkpoints.named_checkpoint(model_dir, name).path)


def _rewrite_state_file(model_dir: str, old_state: bytes, names: list[str], timestamps: list[str], fault: str) -> None:
    backup = f"{checkpoints.STATE_FILE}.before-{set_aside.timestamp()}"
    storage.write_bytes(storage.join(model_dir, backup), old_state)
    storage.write_bytes(storage.join(model_dir, checkpoints.STATE_FILE), checkpoints.format_state(names, timestamps))
    log.warning("The newest checkpoint is damaged: %s. Resuming from %s.", fault, posixpath.basename(names[-1]))

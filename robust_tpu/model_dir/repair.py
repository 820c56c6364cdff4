"""Making a job resume from its newest complete checkpoint. Nothing is ever deleted."""

from __future__ import annotations

import functools
import heapq
import posixpath
import re
from typing import Callable, NamedTuple

from ..base import storage
from ..base.output import log
from . import checkpoint_index, checkpoints, integrity, set_aside
from .folder import LARGEST_POINTER, ModelFolder
from .layouts import Saved
from .status import HostStatus
from .writers import find_writer

_LATEST = 20  # A folder may hold many runs. Only the checkpoints that were written last are checked.
_NO_OLDER = (
    "The newest checkpoint looks damaged ({fault}), and there is no complete one before it. If the command cannot "
    "read it, restore it, or {fix} to train from the start."
)
_STATE_LINE = re.compile(rb"""\s*(\w+ *: *(".*"|'.*'|[0-9.e+-]+))?\s*(#.*)?""")


class Damage(NamedTuple):
    fault: str  # It names the file.
    prefixes: tuple[str, ...]  # Of the paths of the damaged files.
    skip: Callable[[], None] | None  # Makes the job resume from an older checkpoint, if there is a complete one.
    manual_fix: str


class Repairs(NamedTuple):
    made: bool
    left: list[str]  # A sentence about each damaged checkpoint that is still in place.


def repair(folder: ModelFolder, own: HostStatus, may_proceed: Callable[[], bool] = lambda: True) -> Repairs:
    """Skip the newest checkpoints of the last refresh if they are truncated, and nothing is writing them."""
    made, left = False, []
    for damage in _find_damage(folder):
        if damage.skip is None:
            left.append(_NO_OLDER.format(fault=damage.fault, fix=damage.manual_fix))
            continue
        writer = find_writer(folder, damage.prefixes, own)
        if writer is not None:
            left.append(f"The newest checkpoint is incomplete ({damage.fault}), and stays in place, as {writer}.")
        elif may_proceed():
            damage.skip()
            made = True
    return Repairs(made, left)


def _find_damage(folder: ModelFolder) -> list[Damage]:
    states = [path for path in folder.listing if f"/{path}".endswith(f"/{checkpoints.STATE_FILE}")]
    states = [path for path in states if folder.listing[path].size <= LARGEST_POINTER]
    states = [path for path in states if set_aside.FOLDER not in path]
    states = heapq.nlargest(_LATEST, states, key=lambda path: folder.listing[path].written)
    series = heapq.nlargest(_LATEST, folder.series.values(), key=lambda members: members[-1].written)
    found = [_damage_behind(folder, path) for path in states] + [_damage_in(folder, members) for members in series]
    return list(filter(None, found))


def _damage_in(folder: ModelFolder, members: list[Saved]) -> Damage | None:
    """Keras and Orbax resume from the highest number, so a truncated checkpoint must be moved away."""
    faults: dict[str, str] = {}  # By name, the newest first.
    skip = None
    for saved in reversed(members):
        known, fault = integrity.check(folder.path, saved.name, folder.listing)
        if fault is None:
            if known and saved.number is not None:
                skip = functools.partial(_set_aside, folder.path, faults, saved.name)
            break
        faults[saved.name] = fault
    if not faults:
        return None
    return Damage(next(iter(faults.values())), tuple(faults), skip, "move it away")


def _set_aside(model_dir: str, faults: dict[str, str], older: str) -> None:
    for name, fault in faults.items():
        target = f"{set_aside.FOLDER}/{set_aside.timestamp()}/{name}.truncated"
        set_aside.move(model_dir, name, target)
        log.warning("The newest checkpoint is damaged: %s. Moved it to %s, to resume from %s.", fault, target, older)


def _damage_behind(folder: ModelFolder, state_file: str) -> Damage | None:
    """TensorFlow resumes from what its `checkpoint` file names, so that must name a complete checkpoint."""
    inner = posixpath.dirname(state_file)
    model_dir = storage.join(folder.path, inner).rstrip("/")
    state = checkpoints.read_state(model_dir)
    if state is None:
        return None
    latest = checkpoints.state_field(state, "model_checkpoint_path")
    if latest and _STATE_LINE.fullmatch(state.rpartition(b"\n")[2]):
        fault, listed = _damage(model_dir, latest[0]), checkpoints.state_field(state, "all_model_checkpoint_paths")
    else:  # TensorFlow would ignore such a file, and train from the start.
        fault, listed = "the file 'checkpoint' is truncated", []
    if fault is None:
        return None
    names = _up_to_last_complete(model_dir, listed)
    timestamps = set_aside.timestamps_in(state, len(names)) if names else []
    names = names or _up_to_last_complete(model_dir, set_aside.indexed(folder, inner))
    if not names and not latest:  # The command's file of that name is of another kind.
        return None

    def skip() -> None:
        _resume_from(model_dir, names, timestamps, state)
        log.warning("The newest checkpoint is damaged: %s. Resuming from %s.", fault, posixpath.basename(names[-1]))

    prefixes = (state_file, *(posixpath.join(inner, posixpath.basename(name)) for name in latest))
    return Damage(fault, prefixes, skip if names else None, "move the file 'checkpoint' away")


def _up_to_last_complete(model_dir: str, names: list[str]) -> list[str]:
    while names and _damage(model_dir, names[-1]):
        names = names[:-1]
    return names


def _resume_from(model_dir: str, names: list[str], timestamps: list[str], state: bytes) -> None:
    backup = f"{checkpoints.STATE_FILE}.before-{set_aside.timestamp()}"
    storage.write_bytes(storage.join(model_dir, backup), state)
    storage.write_bytes(storage.join(model_dir, checkpoints.STATE_FILE), set_aside.state_naming(names, timestamps))


def _damage(model_dir: str, name: str) -> str | None:
    return checkpoint_index.damage(checkpoints.named_checkpoint(model_dir, name).path)

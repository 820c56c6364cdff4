"""Making a job resume from its newest complete checkpoint. Nothing is ever deleted."""

from __future__ import annotations

import heapq
import os
import posixpath
import re
import time
from typing import Callable

from ..base import storage
from ..base.output import log
from . import checkpoint_index, checkpoints, integrity
from .folder import LARGEST_POINTER, ModelFolder
from .layouts import Saved

SET_ASIDE = "robust_tpu_set_aside"
_LATEST = 20  # A folder may hold many runs. Only the checkpoints that were written last are checked.
_NO_OLDER = (
    "The newest checkpoint looks damaged ({fault}), and there is no complete one before it. If the command cannot "
    "read it, restore it, or {fix} to train from the start."
)
_STATE_LINE = re.compile(rb"""\s*(\w+ *: *(".*"|'.*'|[0-9.e+-]+))?\s*(#.*)?""")


def repair(folder: ModelFolder, warn: Callable[[str], None]) -> bool:
    """Skip the newest checkpoints of the last refresh if they are truncated. Returns whether any was."""
    states = [path for path in folder.listing if f"/{path}".endswith(f"/{checkpoints.STATE_FILE}")]
    states = [path for path in states if folder.listing[path].size <= LARGEST_POINTER and SET_ASIDE not in path]
    states = heapq.nlargest(_LATEST, states, key=lambda path: folder.listing[path].written)
    series = heapq.nlargest(_LATEST, folder.series.values(), key=lambda members: members[-1].written)
    repaired = [_repair_tensorflow(folder, posixpath.dirname(path), warn) for path in states]
    return any([*repaired, *(_set_aside_truncated(folder, members, warn) for members in series)])


def _set_aside_truncated(folder: ModelFolder, members: list[Saved], warn: Callable[[str], None]) -> bool:
    """Keras and Orbax resume from the highest number, so a truncated checkpoint must be moved away."""
    truncated, older = [], None
    for saved in reversed(members):
        known, fault = integrity.check(folder.path, saved.name, folder.listing)
        if fault is None:
            older = saved if known and saved.number is not None else None
            break
        truncated.append((saved, fault))
    if truncated and older is None:
        warn(_NO_OLDER.format(fault=truncated[0][1], fix="move it away"))
    if not truncated or older is None:
        return False
    fs, root = storage.filesystem(folder.path)
    for saved, fault in truncated:
        target = f"{SET_ASIDE}/{_now()}/{saved.name}.truncated"
        fs.makedirs(posixpath.dirname(storage.join(root, target)), exist_ok=True)
        fs.mv(storage.join(root, saved.name), storage.join(root, target), recursive=True)
        log.warning(
            "The newest checkpoint is damaged: %s. Moved it to %s, to resume from %s.", fault, target, older.name
        )
    return True


def _repair_tensorflow(folder: ModelFolder, inner: str, warn: Callable[[str], None]) -> bool:
    """Make the `checkpoint` file name the newest complete checkpoint, and keep the old file under another name."""
    model_dir = storage.join(folder.path, inner).rstrip("/")
    state = checkpoints.read_state(model_dir)
    if state is None:
        return False
    latest = checkpoints.state_field(state, "model_checkpoint_path")
    if latest and _STATE_LINE.fullmatch(state.rpartition(b"\n")[2]):
        fault, listed = _damage(model_dir, latest[0]), checkpoints.state_field(state, "all_model_checkpoint_paths")
    else:  # TensorFlow would ignore such a file, and train from the start.
        fault, listed = "the file 'checkpoint' is truncated", []
    if fault is None:
        return False
    names = _up_to_last_complete(model_dir, listed)
    timestamps = _timestamps(state, len(names)) if names else []
    names = names or _up_to_last_complete(model_dir, _indexed(folder, inner))
    if names:
        _resume_from(model_dir, names, timestamps, state)
        log.warning("The newest checkpoint is damaged: %s. Resuming from %s.", fault, posixpath.basename(names[-1]))
    elif latest:  # Only warn: the command's files may be of another kind, or on other hosts.
        warn(_NO_OLDER.format(fault=fault, fix="move the file 'checkpoint' away"))
    return bool(names)


def _up_to_last_complete(model_dir: str, names: list[str]) -> list[str]:
    while names and _damage(model_dir, names[-1]):
        names = names[:-1]
    return names


def _resume_from(model_dir: str, names: list[str], timestamps: list[str], state: bytes) -> None:
    backup = f"{checkpoints.STATE_FILE}.before-{_now()}"
    storage.write_bytes(storage.join(model_dir, backup), state)
    lines = [f"model_checkpoint_path: {_quoted(names[-1])}"]
    lines += [f"all_model_checkpoint_paths: {_quoted(name)}" for name in names]
    lines += timestamps
    storage.write_bytes(storage.join(model_dir, checkpoints.STATE_FILE), "\n".join([*lines, ""]).encode())


def _timestamps(state: bytes, count: int) -> list[str]:
    """The lines without which a CheckpointManager would forget the first `count` checkpoints."""
    text = state.decode(errors="replace")
    saved_at = re.findall(r"all_model_checkpoint_timestamps: \S+", text)
    return saved_at[:count] + re.findall(r"last_preserved_timestamp: \S+", text)


def _quoted(name: str) -> str:
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in os.fsencode(name))
    return f'"{"".join(escaped)}"'


def _damage(model_dir: str, name: str) -> str | None:
    return checkpoint_index.damage(checkpoints.named_checkpoint(model_dir, name).path)


def _indexed(folder: ModelFolder, inner: str) -> list[str]:
    """The TensorFlow checkpoints that have an index in that subfolder, oldest first."""
    indexes = [path for path in folder.listing if path.endswith(".index") and posixpath.dirname(path) == inner]
    names = [posixpath.basename(path)[: -len(".index")] for path in indexes]
    return sorted(names, key=lambda name: checkpoints.named_checkpoint("", name).step or 0)


def _now() -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())

"""What the supervisor reads and mends in a model folder."""

from __future__ import annotations

import os
import re
import time
from typing import Any, NamedTuple

from ..base import storage
from ..base.output import log
from . import checkpoint_index, checkpoints

# Checkpoints of Keras, Orbax, Flax and PyTorch, which keep no `checkpoint` file.
_OTHER_CHECKPOINT = re.compile(r"^(step[-_]?)?[0-9]+$|checkpoint|ckpt|\.(keras|h5|hdf5|pt|pth|safetensors)$")
_NO_CHECKPOINT = re.compile(r"(?<![a-z])te?mp|^checkpoint(\.before-|$)|\.(log|txt|lock|meta|data-.*)$")
_STATE_LINE = re.compile(rb"""\s*(\w+ *: *(".*"|'.*'|[0-9.e+-]+))?\s*(#.*)?""")
_ONE_NUMBER = re.compile(r"[^0-9]*([0-9]+)(\.[a-z][a-z0-9.]*)?")


class Saved(NamedTuple):
    """The newest checkpoint. Two of these differ if another was saved in between."""

    name: str
    step: int | None
    written: str = ""  # Tells apart checkpoints that have no step.


def newest(model_dir: str) -> Saved | None:
    """The checkpoint that TensorFlow would resume from, or else the newest file that is named like one."""
    latest = checkpoints.latest_checkpoint(model_dir)
    if latest is not None and latest.step is not None:
        return Saved(_basename(latest.path), latest.step)
    listing = _listing(model_dir)
    if latest is not None:
        return Saved(_basename(latest.path), None, _written(listing.get(checkpoints.STATE_FILE, {})))
    names = [name for name in listing if _OTHER_CHECKPOINT.search(name) and not _NO_CHECKPOINT.search(name)]
    if not names:
        return None
    name = max(names, key=lambda name: (_written(listing[name]), _step_in(name) or 0))
    return Saved(name, _step_in(name), _written(listing[name]))


def is_advance(before: Saved | None, after: Saved | None) -> bool:
    """Whether `after` holds work that `before` does not. Saving step 0, or the same step again, is no advance."""
    if after is None or after.step is None or (before is not None and before.step is None):
        return after is not None and after != before
    return after.step > ((before and before.step) or 0)


def repair(model_dir: str) -> None:
    """If the newest checkpoint was cut short, make the `checkpoint` file name the newest whole one.

    Nothing is deleted, and the old `checkpoint` file is kept under another name.
    """
    state = checkpoints.read_state(model_dir)
    if state is None:
        return
    latest = checkpoints.state_field(state, "model_checkpoint_path")
    if latest and _STATE_LINE.fullmatch(state.rpartition(b"\n")[2]):
        fault, listed = _damage(model_dir, latest[0]), checkpoints.state_field(state, "all_model_checkpoint_paths")
    else:  # TensorFlow would ignore such a file, and train from the start.
        fault, listed = "the file 'checkpoint' is cut short", []
    if fault is None:
        return
    names = _up_to_last_whole(model_dir, listed)
    timestamps = _timestamps(state, len(names)) if names else []
    names = names or _up_to_last_whole(model_dir, _saved_names(model_dir))
    if names:
        _resume_from(model_dir, names, timestamps, state)
        log.warning("The newest checkpoint is damaged: %s. Resuming from %s.", fault, _basename(names[-1]))
    elif latest:  # The command has the last word: its files may be of another kind, or on other hosts.
        log.warning(
            "The newest checkpoint looks damaged (%s), and there is no whole one before it. If the command cannot "
            "read it, restore its files, or move the file 'checkpoint' away to train from the start.",
            fault,
        )


def _up_to_last_whole(model_dir: str, names: list[str]) -> list[str]:
    while names and _damage(model_dir, names[-1]):
        names = names[:-1]
    return names


def _resume_from(model_dir: str, names: list[str], timestamps: list[str], state: bytes) -> None:
    backup = time.strftime(f"{checkpoints.STATE_FILE}.before-%Y%m%dT%H%M%SZ", time.gmtime())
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


def _saved_names(model_dir: str) -> list[str]:
    """The TensorFlow checkpoints that have an index in the folder, oldest first."""
    names = [file[: -len(".index")] for file in _listing(model_dir) if file.endswith(".index")]
    return sorted(names, key=lambda name: checkpoints.named_checkpoint(model_dir, name).step or 0)


def _listing(folder: str) -> dict[str, dict[str, Any]]:
    fs, path = storage.filesystem(folder)
    try:
        return {_basename(entry["name"]): entry for entry in fs.ls(path, detail=True)}
    except FileNotFoundError:
        return {}


def _basename(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _written(entry: dict[str, Any]) -> str:
    return str(entry.get("updated") or entry.get("mtime") or "")


def _step_in(name: str) -> int | None:
    match = _ONE_NUMBER.fullmatch(re.sub(r"\.(h|hdf)5$", "", name))
    return int(match[1]) if match else None

"""Moving checkpoints out of a job's way, and back. Nothing is ever deleted."""

from __future__ import annotations

import os
import posixpath
import re
import time
from typing import Dict, List, NamedTuple, Sequence

from ..base import storage
from . import checkpoints, layouts
from .folder import ModelFolder
from .layouts import Saved
from .listing import list_folder

FOLDER = "robust_tpu_set_aside"
Series = Dict[str, List[Saved]]  # Each with its oldest checkpoint first.


class Cut(NamedTuple):
    """Of one series."""

    kept: Saved  # It becomes the newest.
    moved: Sequence[Saved]


def all_checkpoints(folder: ModelFolder) -> Series:
    """The folder's own series have only the newest of TensorFlow's, which its `checkpoint` file names."""
    series = dict(folder.series)
    for key, (*_, newest) in folder.series.items():
        if _is_tensorflows(folder, newest):
            older = [_like(newest, name) for name in _alike(folder, newest)]
            series[key] = [*(saved for saved in older if (saved.number or 0) < (newest.number or 0)), newest]
    return series


def cut_off(folder: ModelFolder, cuts: Sequence[Cut], why: str) -> str:
    """Returns where in the model folder the checkpoints now are. `why` is added to their names, to hide them."""
    place = new_place(folder)
    for cut in cuts:
        if cut.moved and _is_tensorflows(folder, cut.kept):
            _point_to(folder, cut.kept, place, why)
        for saved in cut.moved:
            parts = [path for path in folder.listing if _is_tensorflow_file(path, saved.name)]
            for path in parts or [saved.name]:
                move(folder.path, path, f"{place}/{path}.{why}")
    return place


def put_back(model_dir: str, place: str, why: str) -> None:
    """TensorFlow's `checkpoint` files go last, so that they never name what is not there."""
    matches = [re.match(rf"(.*?)\.{why}(/|$)", path) for path in list_folder(storage.join(model_dir, place))]
    names = {match[1] for match in matches if match}
    for name in sorted(names, key=lambda name: posixpath.basename(name) == checkpoints.STATE_FILE):
        move(model_dir, f"{place}/{name}.{why}", name)


def new_place(folder: ModelFolder) -> str:
    place = f"{FOLDER}/{timestamp()}"
    while any(path.startswith(f"{place}/") for path in folder.listing):
        place += "+"
    return place


def move(model_dir: str, source: str, target: str) -> None:
    fs, root = storage.filesystem(model_dir)
    fs.makedirs(posixpath.dirname(storage.join(root, target)), exist_ok=True)
    fs.mv(storage.join(root, source), storage.join(root, target), recursive=True)


def indexed(folder: ModelFolder, inner: str) -> list[str]:
    """The TensorFlow checkpoints that have an index in that subfolder, oldest first."""
    indexes = [path for path in folder.listing if path.endswith(".index") and posixpath.dirname(path) == inner]
    names = [posixpath.basename(path)[: -len(".index")] for path in indexes]
    return sorted(names, key=lambda name: checkpoints.named_checkpoint("", name).step or 0)


def state_naming(names: Sequence[str], timestamps: Sequence[str]) -> bytes:
    """A `checkpoint` file that lists these, and resumes from the last."""
    lines = [f"model_checkpoint_path: {_quoted(names[-1])}"]
    lines += [f"all_model_checkpoint_paths: {_quoted(name)}" for name in names]
    return "\n".join([*lines, *timestamps, ""]).encode()


def timestamps_in(state: bytes, count: int) -> list[str]:
    """The lines without which a CheckpointManager would forget the first `count` checkpoints."""
    text = state.decode(errors="replace")
    saved_at = re.findall(r"all_model_checkpoint_timestamps: \S+", text)
    return saved_at[:count] + re.findall(r"last_preserved_timestamp: \S+", text)


def timestamp() -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())


def _point_to(folder: ModelFolder, kept: Saved, place: str, why: str) -> None:
    state_file = posixpath.join(posixpath.dirname(kept.name), checkpoints.STATE_FILE)
    state = storage.read_bytes(storage.join(folder.path, state_file))
    listed = checkpoints.state_field(state, "all_model_checkpoint_paths")
    numbers = [checkpoints.named_checkpoint("", name).step for name in listed]
    names = listed[: numbers.index(kept.number) + 1] if kept.number in numbers else []
    new_state = state_naming(names or [posixpath.basename(kept.name)], timestamps_in(state, len(names)))
    storage.write_bytes(storage.join(folder.path, f"{place}/{state_file}.{why}"), state)
    storage.write_bytes(storage.join(folder.path, state_file), new_state)


def _is_tensorflows(folder: ModelFolder, saved: Saved) -> bool:
    state_file = posixpath.join(posixpath.dirname(saved.name), checkpoints.STATE_FILE)
    return f"{saved.name}.index" in folder.listing and state_file in folder.listing


def _is_tensorflow_file(path: str, prefix: str) -> bool:
    return path.startswith((f"{prefix}.index", f"{prefix}.meta", f"{prefix}.data-"))


def _alike(folder: ModelFolder, saved: Saved) -> list[str]:
    inner = posixpath.dirname(saved.name)
    names = [posixpath.join(inner, name) for name in indexed(folder, inner)]
    return [name for name in names if layouts.series_of(name) == layouts.series_of(saved.name)]


def _like(saved: Saved, name: str) -> Saved:
    return saved._replace(name=name, number=checkpoints.named_checkpoint("", name).step)


def _quoted(name: str) -> str:
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in os.fsencode(name))
    return f'"{"".join(escaped)}"'

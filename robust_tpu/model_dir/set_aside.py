"""Moving checkpoints out of a job's way, and back. Nothing is ever deleted."""

from __future__ import annotations

import posixpath
import re
import time
from typing import NamedTuple, Sequence

from ..base import storage
from . import checkpoints, layouts
from .folder import ModelFolder
from .layouts import Saved, Series
from .listing import list_folder

FOLDER = "robust_tpu_set_aside"


class Cut(NamedTuple):
    """How to shorten one series of checkpoints."""

    kept: Saved  # This becomes the newest.
    moved: Sequence[Saved]


def all_checkpoints(folder: ModelFolder) -> Series:
    """Like `folder.series`, but with TensorFlow's older checkpoints beside the one that its state file names."""
    series = dict(folder.series)
    for key, members in folder.series.items():
        newest = members[-1]
        if _is_tensorflow_checkpoint(folder, newest):
            series[key] = [*_older_tensorflow_checkpoints(folder, newest), newest]
    return series


def cut_off(folder: ModelFolder, cuts: Sequence[Cut], why: str) -> str:
    """Move checkpoints to a new subfolder, and return its path. `why` is appended to their names, to hide them."""
    place = new_place(folder)
    for cut in cuts:
        if cut.moved and _is_tensorflow_checkpoint(folder, cut.kept):
            _point_state_file_to(folder, cut.kept, place, why)
        for saved in cut.moved:
            for path in _paths_of(folder, saved):
                move(folder.path, path, f"{place}/{path}.{why}")
    return place


def put_back(model_dir: str, place: str, why: str) -> None:
    """Undo `cut_off`."""
    names = set()
    for path in list_folder(storage.join(model_dir, place)):
        match = re.match(rf"(.*?)\.{why}(/|$)", path)
        if match:
            names.add(match[1])
    # TensorFlow's state files go last, so that they never name a checkpoint that is not there.
    for name in sorted(names, key=lambda name: posixpath.basename(name) == checkpoints.STATE_FILE):
        move(model_dir, f"{place}/{name}.{why}", name)


def new_place(folder: ModelFolder) -> str:
    """The path of a subfolder that is not in use yet, for checkpoints that are set aside now."""
    place = f"{FOLDER}/{timestamp()}"
    while any(path.startswith(f"{place}/") for path in folder.listing):
        place += "+"
    return place


def move(model_dir: str, source: str, target: str) -> None:
    """Move a file or a folder. Both paths are relative to `model_dir`."""
    fs, root = storage.filesystem(model_dir)
    fs.makedirs(posixpath.dirname(storage.join(root, target)), exist_ok=True)
    fs.mv(storage.join(root, source), storage.join(root, target), recursive=True)


def timestamp() -> str:
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())


def _paths_of(folder: ModelFolder, saved: Saved) -> list[str]:
    """A TensorFlow checkpoint is several files with one prefix. Any other is one file or one folder."""
    prefixes = (f"{saved.name}.index", f"{saved.name}.meta", f"{saved.name}.data-")
    tensorflow_files = [path for path in folder.listing if path.startswith(prefixes)]
    return tensorflow_files or [saved.name]


def _state_file_beside(saved: Saved) -> str:
    return posixpath.join(posixpath.dirname(saved.name), checkpoints.STATE_FILE)


def _is_tensorflow_checkpoint(folder: ModelFolder, saved: Saved) -> bool:
    return f"{saved.name}.index" in folder.listing and _state_file_beside(saved) in folder.listing


def _older_tensorflow_checkpoints(folder: ModelFolder, newest: Saved) -> list[Saved]:
    subfolder = posixpath.dirname(newest.name)
    series = layouts.series_of(newest.name)
    older = []
    for base_name in checkpoints.names_with_index(folder.listing, subfolder):
        name = posixpath.join(subfolder, base_name)
        number = checkpoints.number_in(name)
        if layouts.series_of(name) == series and (number or 0) < (newest.number or 0):
            older.append(newest._replace(name=name, number=number))
    return older


def _point_state_file_to(folder: ModelFolder, kept: Saved, place: str, why: str) -> None:
    """Make TensorFlow resume from `kept`. The old state file is copied to `place` first."""
    state_file = _state_file_beside(kept)
    old_state = storage.read_bytes(storage.join(folder.path, state_file))
    listed = checkpoints.state_field(old_state, checkpoints.ALL_FIELD)
    numbers = [checkpoints.number_in(name) for name in listed]
    if kept.number in numbers:
        count = numbers.index(kept.number) + 1
        names = listed[:count]
    else:
        count = 0
        names = [posixpath.basename(kept.name)]
    new_state = checkpoints.format_state(names, checkpoints.timestamp_lines(old_state, count))
    storage.write_bytes(storage.join(folder.path, f"{place}/{state_file}.{why}"), old_state)
    storage.write_bytes(storage.join(folder.path, state_file), new_state)

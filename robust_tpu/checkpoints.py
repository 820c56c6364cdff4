"""Reading a model folder's checkpoints without TensorFlow."""

from __future__ import annotations

import codecs
import os
import re
from typing import NamedTuple

from . import storage


class Checkpoint(NamedTuple):
    path: str  # The prefix of its files, as in "model.ckpt-1000".
    step: int | None  # None if the name holds no step.


def latest_checkpoint(model_dir: storage.PathLike) -> Checkpoint | None:
    """The checkpoint that TensorFlow would resume from, as the folder's `checkpoint` file names it."""
    try:
        state = storage.read_bytes(storage.join(model_dir, "checkpoint"))
    except FileNotFoundError:
        return None
    match = re.search(rb'^model_checkpoint_path: *"(.*)"', state, re.MULTILINE)
    if match is None:
        return None
    path = codecs.decode(match[1], "unicode_escape").encode("latin-1").decode()
    if not (storage.is_remote(path) or os.path.isabs(path)):
        path = storage.join(model_dir, path)
    step = re.search(r"-([0-9]+)$", path)
    return Checkpoint(path, int(step[1]) if step else None)

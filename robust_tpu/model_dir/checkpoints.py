"""Reading a model folder's checkpoints without TensorFlow."""

from __future__ import annotations

import codecs
import os
import re
from typing import NamedTuple

from ..base import storage

STATE_FILE = "checkpoint"


class Checkpoint(NamedTuple):
    path: str  # The prefix of its files, as in "model.ckpt-1000".
    step: int | None  # None if the name holds no step.


def latest_checkpoint(model_dir: storage.PathLike) -> Checkpoint | None:
    """The checkpoint that TensorFlow would resume from, as the folder's `checkpoint` file names it."""
    names = state_field(read_state(model_dir) or b"", "model_checkpoint_path")
    return named_checkpoint(model_dir, names[0]) if names else None


def read_state(model_dir: storage.PathLike) -> bytes | None:
    """The folder's `checkpoint` file, if it has one."""
    try:
        return storage.read_bytes(storage.join(model_dir, STATE_FILE))
    except (FileNotFoundError, IsADirectoryError):
        return None


def state_field(state: bytes, field: str) -> list[str]:
    r"""The values of a string field of a `checkpoint` file.

    >>> state_field(b'paths: "caf\\303\\251-1"\npaths: "b-2"\n', "paths")
    ['café-1', 'b-2']
    """
    line = rb"""^[ \t]*%s *: *(["'])((?:\\.|[^\\\n])*?)\1""" % field.encode()
    values = [value for _, value in re.findall(line, state, re.MULTILINE) if value]
    return [os.fsdecode(codecs.decode(value, "unicode_escape").encode("latin-1")) for value in values]


def named_checkpoint(model_dir: storage.PathLike, name: str) -> Checkpoint:
    """The checkpoint that a `checkpoint` file means by `name`, which may be relative to its folder."""
    path = name if storage.is_remote(name) or os.path.isabs(name) else storage.join(model_dir, name)
    step = re.search(r"-([0-9]+)$", name)
    return Checkpoint(path, int(step[1]) if step else None)

"""Reading and writing TensorFlow's `checkpoint` file without TensorFlow.

That *state file* is a protocol buffer in text form. It lists a folder's checkpoints, and names the one to resume from.
"""

from __future__ import annotations

import codecs
import os
import posixpath
import re
from typing import Iterable, NamedTuple, Sequence

from ..base import storage

STATE_FILE = "checkpoint"
LATEST_FIELD = "model_checkpoint_path"
ALL_FIELD = "all_model_checkpoint_paths"
_COMPLETE_LINE = re.compile(rb"""\s*(\w+ *: *(".*"|'.*'|[0-9.e+-]+))?\s*(#.*)?""")


class Checkpoint(NamedTuple):
    path: str  # The prefix of its files, as in "model.ckpt-1000".
    step: int | None  # None if the name holds no step.


def latest_checkpoint(model_dir: storage.PathLike) -> Checkpoint | None:
    """The checkpoint that TensorFlow would resume from, as the folder's state file names it."""
    names = state_field(read_state(model_dir) or b"", LATEST_FIELD)
    if not names:
        return None
    return named_checkpoint(model_dir, names[0])


def named_checkpoint(model_dir: storage.PathLike, name: str) -> Checkpoint:
    """The checkpoint that a state file means by `name`, which may be relative to its folder."""
    if storage.is_remote(name) or os.path.isabs(name):
        return Checkpoint(name, number_in(name))
    return Checkpoint(storage.join(model_dir, name), number_in(name))


def number_in(name: str) -> int | None:
    """The number at the end of a checkpoint's name, as in "model.ckpt-1000"."""
    match = re.search(r"-([0-9]+)$", name)
    if match is None:
        return None
    return int(match[1])


def names_with_index(paths: Iterable[str], subfolder: str) -> list[str]:
    """The names of the checkpoints whose index file is among `paths` and directly in `subfolder`, oldest first."""
    indexes = [path for path in paths if path.endswith(".index") and posixpath.dirname(path) == subfolder]
    names = [posixpath.basename(path)[: -len(".index")] for path in indexes]
    return sorted(names, key=lambda name: number_in(name) or 0)


def read_state(model_dir: storage.PathLike) -> bytes | None:
    """The content of the folder's state file, if it has one."""
    try:
        return storage.read_bytes(storage.join(model_dir, STATE_FILE))
    except (FileNotFoundError, IsADirectoryError):
        return None


def state_field(state: bytes, field: str) -> list[str]:
    r"""The values of a string field of a state file.

    >>> state_field(b'paths: "caf\\303\\251-1"\npaths: "b-2"\n', "paths")
    ['café-1', 'b-2']
    """
    line = rb"""^[ \t]*%s *: *(["'])((?:\\.|[^\\\n])*?)\1""" % field.encode()
    return [_unescape(value) for _quote, value in re.findall(line, state, re.MULTILINE) if value]


def ends_with_complete_line(state: bytes) -> bool:
    last_line = state.rpartition(b"\n")[2]
    return _COMPLETE_LINE.fullmatch(last_line) is not None


def timestamp_lines(state: bytes, count: int) -> list[str]:
    """The lines without which a CheckpointManager would forget the first `count` checkpoints of a state file."""
    text = state.decode(errors="replace")
    saved_at = re.findall(r"all_model_checkpoint_timestamps: \S+", text)
    return saved_at[:count] + re.findall(r"last_preserved_timestamp: \S+", text)


def format_state(names: Sequence[str], timestamps: Sequence[str]) -> bytes:
    """A state file that lists `names`, and resumes from the last of them."""
    lines = [f'{LATEST_FIELD}: "{_escape(names[-1])}"']
    lines += [f'{ALL_FIELD}: "{_escape(name)}"' for name in names]
    lines += timestamps
    return "".join(f"{line}\n" for line in lines).encode()


def _escape(name: str) -> str:
    parts = []
    for byte in os.fsencode(name):
        if 32 <= byte < 127 and byte not in b'"\\':
            parts.append(chr(byte))
        else:
            parts.append(f"\\{byte:03o}")
    return "".join(parts)


def _unescape(value: bytes) -> str:
    # unicode_escape turns each byte into the character of the same number, and Latin-1 turns it back.
    return os.fsdecode(codecs.decode(value, "unicode_escape").encode("latin-1"))

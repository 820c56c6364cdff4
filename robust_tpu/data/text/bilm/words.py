"""Finding the words and sentences of UTF-8 text with array operations, exactly as `str.split()` would."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ....base.arrays import Array

HEAD, WIDEST = 16, 64  # So many bytes of a word are handled as one value, at first and at most.

_WIDE_SPACES = [
    chr(code) for code in (0x85, 0xA0, 0x1680, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F, 0x3000)
]
_WIDE_CODES = np.array([int.from_bytes(space.encode(), "big") for space in _WIDE_SPACES])


class Words(NamedTuple):
    """Words as places in `text`, which goes on for at least WIDEST bytes after the last of them."""

    text: Array
    starts: Array
    lengths: Array

    def select(self, which: Array) -> Words:
        return Words(self.text, self.starts[which], self.lengths[which])

    def heads(self, width: int = HEAD) -> Array:
        """Each word's first `width` bytes, filled up with zeros, as 64-bit columns."""
        windows = np.ndarray((len(self.text) - width + 1,), f"V{width}", self.text.data, strides=(1,))
        heads = windows[self.starts].view("<u8").reshape(-1, width // 8)
        heads &= _masks(width).take(self.lengths, axis=0, mode="clip")
        return heads

    def as_bytes(self) -> list[bytes]:
        text = self.text.data
        return [bytes(text[start : start + n]) for start, n in zip(self.starts.tolist(), self.lengths.tolist())]


@functools.lru_cache(maxsize=None)
def _masks(width: int) -> Array:
    """Row n keeps the first n bytes."""
    return (np.tri(width + 1, width, -1) * 255).astype(np.uint8).view("<u8")


def as_text(*parts: bytes) -> Array:
    """The parts as one array, with a line end before and after each, and room to read WIDEST bytes at any word."""
    return np.frombuffer(b"\n".join([b"", *parts, b" " * WIDEST]), np.uint8)


def word_bounds(text: Array) -> Array:
    """One row of (start, end) for each word of a text made by `as_text`."""
    space = _is_space(text)
    edge = np.empty(len(text), bool)
    edge[0] = False
    np.not_equal(space[1:], space[:-1], out=edge[1:])
    return np.flatnonzero(edge).reshape(-1, 2)


def split(text: Array) -> Words:
    """All the words of a text made by `as_text`."""
    starts, ends = word_bounds(text).T
    return Words(text, starts, ends - starts)


def of_blocks(blocks: list[bytes]) -> Words:
    return split(as_text(*blocks))


def line_bounds(text: Array, bounds: Array) -> Array:
    """The number of words before each line end: line i holds the words from result[i] up to result[i + 1]."""
    return (np.searchsorted(bounds.ravel(), _line_ends(text), "right") >> 1).astype(np.int64)


def sentences(text: Array, bounds: Array) -> tuple[Array, Array]:
    """For each line that is not blank, the number of its first word, and its tokens: its words and one more."""
    lines = line_bounds(text, bounds)
    counts = np.diff(lines)
    filled = counts > 0
    return lines[:-1][filled], counts[filled] + 1


def measure_sentences(text: Array) -> tuple[Array, Array]:
    """For each line that is not blank, the place of the line end before it, and its tokens."""
    space = _is_space(text)
    ends = _line_ends(text)
    counts = np.add.reduceat(space[:-1] > space[1:], ends, dtype=np.int32)
    filled = counts > 0
    return ends[filled], counts[filled].astype(np.int64) + 1


def _line_ends(text: Array) -> Array:
    return np.flatnonzero((text == 10) | (text == 13))


def _is_space(text: Array) -> Array:
    space = ((text - np.uint8(9)) < 5) | ((text - np.uint8(28)) < 5)  # 9 to 13, and 28 to 32.
    if text.max() < 0x80:
        return space
    leads = np.flatnonzero((text == 0xC2) | ((text - np.uint8(0xE1)) < 3))
    code = text[leads].astype(np.int64) << 8 | text[leads + 1]
    wide = text[leads] != 0xC2
    code = np.where(wide, code << 8 | text[leads + 2], code)
    found = _WIDE_CODES.take(np.searchsorted(_WIDE_CODES, code), mode="clip") == code
    space[leads[found]] = space[leads[found] + 1] = space[leads[found & wide] + 2] = True
    return space

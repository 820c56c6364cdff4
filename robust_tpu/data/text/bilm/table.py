"""A map from words to ids that answers for an entire array of words at once."""

from __future__ import annotations

import numpy as np

from ....base.arrays import Array
from .words import HEAD, WIDEST, Words

_PROBES = 3
_SLICE = 1 << 15  # Words entered at a time, so that the temporary arrays stay in the processor's cache.
_ODD = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


class WordTable:
    """An open-addressed hash table, keyed by the bytes and length of a word below `width`, so a match is exact.

    Longer words, and the few that find no free slot, go on to a table of twice the width, and at last to a dict.
    Earlier entries get the better slots, as vocabularies list their most frequent words first. Of equal entries, the
    last one's id is given.
    """

    def __init__(self, entries: Words, width: int | None = None) -> None:
        size = len(entries.starts)
        self.width = width = width or _usual_width(entries)
        self._bits = max(4 * size, 16).bit_length()
        self._slots = np.full((1 << self._bits) + _PROBES, -1, np.int32)
        # An empty slot's -1 finds the last key, which no word has.
        self._keys = np.full((size + 1, width // 8), 2**64 - 1, np.uint64)
        self.repeats: list[int] = []  # Ids of entries that a later, equal entry hides.
        slices = np.split(np.arange(size, dtype=np.int32), range(_SLICE, size, _SLICE))
        others = np.sort(np.concatenate([self._enter(entries.select(ids), ids) for ids in slices]))
        self._other_ids = np.append(others, np.int32(-1))
        left_over = entries.select(others)
        self._others = WordTable(left_over, 2 * width) if width < WIDEST else _Dict(left_over)
        self.repeats += others[self._others.repeats].tolist()

    def look_up(self, words: Words, missing: int, heads: Array | None = None) -> Array:
        """The ids of `words`, with `missing` for those that are no entry. Pass their `heads(width)` if at hand."""
        if heads is not None:
            heads = heads.copy()
        ids = self.find(words, heads)
        ids[ids < 0] = missing
        return ids

    def find(self, words: Words, heads: Array | None = None) -> Array:
        """The ids of `words`, or -1. It overwrites their `heads`."""
        keys = self._keys_of(words, heads)
        slots = self._home(keys)
        is_long = words.lengths >= self.width
        long = np.flatnonzero(is_long)
        slots[long] = 0  # They are not in this table, so avoid the cache misses.
        ids = self._slots.take(slots)
        pending = np.flatnonzero(self._differ(ids, keys) > is_long)
        for probe in range(1, _PROBES):
            pending = pending[ids[pending] >= 0]
            ids[pending] = found = self._slots.take(slots[pending] + probe)
            pending = pending[self._differ(found, keys.take(pending, axis=0))]
        pending = np.concatenate([pending[ids[pending] >= 0], long])
        if len(pending):
            ids[pending] = self._other_ids.take(self._others.find(words.select(pending)))
        return ids

    def _enter(self, words: Words, ids: Array) -> Array:
        """Returns the ids of those that did not get in."""
        self._keys[ids] = keys = self._keys_of(words)
        slots = self._home(keys)
        pending = np.flatnonzero(words.lengths < self.width)
        for probe in range(_PROBES):
            wanted = slots[pending] + probe
            mine = ids[pending]
            free = self._slots[wanted] < 0
            self._slots[wanted[free][::-1]] = mine[free][::-1]
            lost = np.flatnonzero(self._slots[wanted] != mine)
            differ = self._differ(self._slots[wanted[lost]], keys.take(pending[lost], axis=0))
            for slot, word_id in zip(wanted[lost[~differ]].tolist(), mine[lost[~differ]].tolist()):
                hidden, self._slots[slot] = sorted([word_id, int(self._slots[slot])])
                self.repeats.append(hidden)
            pending = pending[lost[differ]]
        return np.concatenate([ids[pending], ids[words.lengths >= self.width]])

    def _keys_of(self, words: Words, heads: Array | None = None) -> Array:
        """The heads with the length in the last byte, which tells "a" from "a\\0". Means nothing for a long word."""
        keys = words.heads(self.width) if heads is None else heads
        keys.view(np.uint8)[:, -1] = np.minimum(words.lengths, self.width)
        return keys

    def _home(self, keys: Array) -> Array:
        mixed = keys[:, -1] * _ODD[1]
        for column in keys.T[:-1]:
            mixed ^= column
            mixed ^= mixed >> np.uint64(32)
            mixed *= _ODD[0]
        mixed >>= np.uint64(64 - self._bits)
        return mixed.view(np.int64)

    def _differ(self, ids: Array, keys: Array) -> Array:
        return (self._keys.take(ids, axis=0) != keys).view(f"u{self.width // 8}").ravel() != 0


def _usual_width(entries: Words) -> int:
    """Wider in scripts with several bytes to a letter, so that most words need one look-up. It changes no result."""
    most_are_long = np.count_nonzero(entries.lengths >= HEAD) > len(entries.lengths) / 2
    return 2 * HEAD if most_are_long else HEAD


class _Dict:
    def __init__(self, entries: Words) -> None:
        listed = entries.as_bytes()
        self._ids = {word: word_id for word_id, word in enumerate(listed)}
        self.repeats = [word_id for word_id, word in enumerate(listed) if self._ids[word] != word_id]

    def find(self, words: Words) -> Array:
        return np.array([self._ids.get(word, -1) for word in words.as_bytes()], np.int32)

"""A map from words to ids that answers for a whole array of words at once."""

from __future__ import annotations

import numpy as np

from ...base.arrays import Array
from .words import HEAD, Words

_PROBES = 3
_SLICE = 1 << 15  # Words entered at a time, so that the temporary arrays stay in the processor's cache.
_ODD = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


class WordTable:
    """An open-addressed hash table, keyed by a short word's bytes and length, so a match is exact.

    Long words, and the few that find no free slot, go in a dict. Earlier entries get the better slots, as
    vocabularies list their most frequent words first. Of equal entries, the last one's id is given.
    """

    def __init__(self, entries: Words) -> None:
        size = len(entries.starts)
        self._bits = max(4 * size, 16).bit_length()
        self._slots = np.full((1 << self._bits) + _PROBES, -1, np.int32)
        self._keys = np.full((size + 1, 2), 2**64 - 1, np.uint64)  # An empty slot's -1 finds a key that no word has.
        self._others: dict[bytes, int] = {}
        self.repeats: list[int] = []  # Ids of entries that a later, equal entry hides.
        for first in range(0, size, _SLICE):
            ids = np.arange(first, min(first + _SLICE, size))
            self._enter(entries.select(ids), ids)

    def look_up(self, words: Words, heads: Array, missing: int) -> Array:
        """The ids of `words`, whose `heads()` are given, with `missing` for those that are no entry."""
        keys = _keys(heads, words.lengths)
        slots = self._home(keys)
        ids = self._slots.take(slots)
        pending = np.flatnonzero(self._differ(ids, keys))
        for probe in range(1, _PROBES):
            pending = pending[ids[pending] >= 0]
            ids[pending] = found = self._slots.take(slots[pending] + probe)
            pending = pending[self._differ(found, keys.take(pending, axis=0))]
        pending = np.concatenate([pending[ids[pending] >= 0], np.flatnonzero(words.lengths >= HEAD)])
        ids[ids < 0] = missing
        ids[pending] = [self._others.get(word, missing) for word in words.select(pending).as_bytes()]
        return ids

    def _enter(self, words: Words, ids: Array) -> None:
        self._keys[ids[0] : ids[-1] + 1] = keys = _keys(words.heads(), words.lengths)
        slots = self._home(keys)
        pending = np.flatnonzero(words.lengths < HEAD)
        for probe in range(_PROBES):
            wanted, mine = slots[pending] + probe, ids[pending]
            free = self._slots[wanted] < 0
            self._slots[wanted[free][::-1]] = mine[free][::-1]
            lost = np.flatnonzero(self._slots[wanted] != mine)
            differ = self._differ(self._slots[wanted[lost]], keys.take(pending[lost], axis=0))
            for slot, word_id in zip(wanted[lost[~differ]].tolist(), mine[lost[~differ]].tolist()):
                hidden, self._slots[slot] = sorted([word_id, int(self._slots[slot])])
                self.repeats.append(hidden)
            pending = pending[lost[differ]]
        pending = np.concatenate([pending, np.flatnonzero(words.lengths >= HEAD)])
        for word, word_id in zip(words.select(pending).as_bytes(), ids[pending].tolist()):
            if word in self._others:
                self.repeats.append(self._others[word])
            self._others[word] = word_id

    def _home(self, keys: Array) -> Array:
        mixed = keys[:, 1] * _ODD[1]
        mixed ^= keys[:, 0]
        mixed ^= mixed >> np.uint64(32)
        mixed *= _ODD[0]
        mixed >>= np.uint64(64 - self._bits)
        return mixed.view(np.int64)

    def _differ(self, ids: Array, keys: Array) -> Array:
        return (self._keys.take(ids, axis=0) != keys).view(np.uint16).ravel() != 0


def _keys(heads: Array, lengths: Array) -> Array:
    """The heads with the length in the last byte, which tells "a" from "a\\0". Means nothing for a long word."""
    keys = heads.copy()
    keys.view(np.uint8)[:, -1] = np.minimum(lengths, HEAD)
    return keys

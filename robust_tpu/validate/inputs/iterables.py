"""An input that Python iterates over, such as a grain dataset, a DataLoader or a generator. It needs no TensorFlow."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from types import SimpleNamespace
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from .pipeline import Pipeline, is_dataset, named_leaves

_NO_GRAPH = SimpleNamespace(node=[], library=SimpleNamespace(function=[]))
_MOST_ROWS = 1 << 16  # That are remembered.
_END = object()


def is_iterable(value: Any) -> bool:
    """Whether it gives batches, and is neither a batch itself nor a tf.data.Dataset."""
    if isinstance(value, (Mapping, tuple, str, bytes, type)) or hasattr(value, "dtype") or is_dataset(value):
        return False
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


class IterablePipeline(Pipeline):
    """Its `tensors` have the shapes of the first two batches, with None for a size in which these differ."""

    is_tensorflow = False

    def __init__(self, make_input: Callable[[], Any], timeout: float) -> None:
        super().__init__(make_input, timeout)
        self.rows: set[int] = set()  # The hashes of its first rows, as long as no two of them are the same.
        self.has_repeated = False
        self.odd_shape: tuple[str, list[int]] | None = None  # The first, with its name, that `tensors` do not cover.
        self._source: Any = None
        self._iterator: Iterator[Any] | None = None

    def definition(self) -> Any:
        return _NO_GRAPH

    def _build(self) -> None:
        self.element = self._source = self._make_input()
        self.is_dataset = is_iterable(self._source)

    def _pull(self) -> dict[str, Any] | None:
        if self._iterator is None:
            self._iterator = iter(self._source)
        batch = next(self._iterator, _END)
        if batch is _END:
            return None
        arrays = named_leaves(_as_nest(batch))
        self._note_shapes(arrays)
        self._note_rows(arrays)
        return arrays

    def _note_shapes(self, arrays: dict[str, Any]) -> None:
        if not self.pulled:
            self.element = None
            self.tensors = {name: _spec(array) for name, array in arrays.items()}
        for name in filter(self.tensors.__contains__, arrays):
            known, shape = self.tensors[name].shape, list(arrays[name].shape)
            if self.pulled == 1:
                known[:] = [size if size == other else None for size, other in zip(known, shape)]
            elif any(size not in (None, other) for size, other in zip(known, shape)):
                self.odd_shape = self.odd_shape or (name, shape)

    def _note_rows(self, arrays: dict[str, Any]) -> None:
        if self.has_repeated or len(self.rows) >= _MOST_ROWS:
            return
        for parts in zip(*(array for array in arrays.values() if array.ndim)):
            row = hash(tuple(np.asarray(part).tobytes() for part in parts))
            self.has_repeated = row in self.rows
            if self.has_repeated:
                return
            self.rows.add(row)

    def _cardinality(self) -> float | None:
        with contextlib.suppress(TypeError, NotImplementedError):
            length = len(self._source)
            return math.inf if length == sys.maxsize else length  # The former is grain's repeat.
        return None

    def _close(self) -> None:
        if self._iterator is not self._source and hasattr(self._iterator, "close"):
            self._iterator.close()  # type: ignore[union-attr]
        self._iterator = self._source = None


class _Shape(list):  # type: ignore[type-arg]
    """As much of a TensorShape as the rules read."""

    @property
    def ndims(self) -> int:
        return len(self)

    def as_list(self) -> list[int | None]:
        return list(self)


def _spec(array: Any) -> Any:
    name = "string" if array.dtype.kind in "OSUT" else array.dtype.name
    return SimpleNamespace(shape=_Shape(array.shape), dtype=SimpleNamespace(name=name))


def _as_nest(batch: Any) -> Any:
    """The batch as dicts and tuples of NumPy arrays. A list of plain values is one array."""
    if dataclasses.is_dataclass(batch):
        batch = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    if isinstance(batch, Mapping):
        return {key: _as_nest(value) for key, value in batch.items()}
    if isinstance(batch, tuple) or (isinstance(batch, list) and not all(map(_is_plain, batch))):
        return tuple(map(_as_nest, batch))
    return None if batch is None else _as_array(batch)


def _is_plain(value: Any) -> bool:
    return np.isscalar(value) or (isinstance(value, list) and all(map(np.isscalar, value)))


def _as_array(value: Any) -> Any:
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # NumPy has no such type.
        value = value.float()
    return np.asarray(value)

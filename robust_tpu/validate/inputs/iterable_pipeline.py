"""An input that Python iterates over, such as a grain dataset, a DataLoader or a generator. It needs no TensorFlow."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import numpy as np

from .pipeline import ArraySpec, Pipeline, is_tf_dataset, named_leaves

_MAX_HASHED_ROWS = 1 << 16
_STRING_KINDS = "OSUT"  # NumPy's codes for objects, bytes, and its two kinds of text.
_END = object()


def is_iterable_of_batches(value: Any) -> bool:
    """Whether the value gives batches, and is neither a batch itself nor a tf.data.Dataset."""
    is_batch = isinstance(value, (Mapping, tuple, str, bytes)) or hasattr(value, "dtype")
    if is_batch or isinstance(value, type) or is_tf_dataset(value):
        return False
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


class NewShape(NamedTuple):
    """An array of a later batch, whose shape does not fit the specs."""

    name: str
    shape: list[int]


class IterablePipeline(Pipeline):
    """Its `specs` come from its first two batches. They have None for a size in which those two differ."""

    sharding_fix = (
        "Give each host its own part, such as dataset[context.input_pipeline_id :: context.num_input_pipelines]."
    )

    def __init__(self, make_input: Callable[[], Any], timeout: float, hashes_rows: bool) -> None:
        """`hashes_rows` says whether to fill `row_hashes`, for a comparison with another host's."""
        super().__init__(make_input, timeout)
        self.row_hashes: set[int] = set()  # Of the first rows, up to the first that repeats an earlier row.
        self.has_repeated_row = False
        self.first_new_shape: NewShape | None = None
        self._hashes_rows = hashes_rows
        self._iterator: Iterator[Any] | None = None

    def _build(self) -> None:
        self.element = self._make_input()
        self.is_dataset = is_iterable_of_batches(self.element)

    def _next_batch(self) -> dict[str, Any] | None:
        if self._iterator is None:
            self._iterator = iter(self.element)
        batch = next(self._iterator, _END)
        if batch is _END:
            return None
        arrays = named_leaves(_as_numpy(batch))
        if self.pulled == 0:
            self.specs = {name: _spec_of(array) for name, array in arrays.items()}
        elif self.pulled == 1:
            self._widen_specs(arrays)
        elif self.first_new_shape is None:
            self.first_new_shape = self._find_new_shape(arrays)
        if self._hashes_rows:
            self._hash_rows(arrays)
        return arrays

    def _widen_specs(self, arrays: dict[str, Any]) -> None:
        for name, array in arrays.items():
            spec = self.specs.get(name)
            if spec is not None:
                shape = [_common_size(known, size) for known, size in zip(spec.shape or [], array.shape)]
                self.specs[name] = spec._replace(shape=shape)

    def _find_new_shape(self, arrays: dict[str, Any]) -> NewShape | None:
        for name, array in arrays.items():
            spec = self.specs.get(name)
            if spec is None:
                continue
            if any(known not in (None, size) for known, size in zip(spec.shape or [], array.shape)):
                return NewShape(name, list(array.shape))
        return None

    def _hash_rows(self, arrays: dict[str, Any]) -> None:
        if self.has_repeated_row or len(self.row_hashes) >= _MAX_HASHED_ROWS:
            return
        columns = [array for array in arrays.values() if array.ndim > 0]
        for row in zip(*columns):
            row_hash = hash(tuple(np.asarray(value).tobytes() for value in row))
            if row_hash in self.row_hashes:
                self.has_repeated_row = True
                return
            self.row_hashes.add(row_hash)

    def _cardinality(self) -> float | None:
        try:
            length = len(self.element)
        except (TypeError, NotImplementedError):
            return None
        if length == sys.maxsize:  # That is the length of a grain dataset that repeats forever.
            return math.inf
        return length

    def _close(self) -> None:
        is_users_iterator = self._iterator is self.element
        if not is_users_iterator and hasattr(self._iterator, "close"):
            self._iterator.close()  # type: ignore[union-attr]
        self._iterator = None
        self.element = None


def _spec_of(array: Any) -> ArraySpec:
    dtype = "string" if array.dtype.kind in _STRING_KINDS else array.dtype.name
    return ArraySpec(list(array.shape), dtype)


def _common_size(first: int | None, second: int) -> int | None:
    if first == second:
        return first
    return None


def _as_numpy(batch: Any) -> Any:
    """The batch as dicts and tuples of NumPy arrays. A list of plain values becomes one array."""
    if batch is None:
        return None
    if dataclasses.is_dataclass(batch):
        batch = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    if isinstance(batch, Mapping):
        return {key: _as_numpy(value) for key, value in batch.items()}
    is_list_of_parts = isinstance(batch, list) and not all(_is_plain_row(row) for row in batch)
    if is_list_of_parts or isinstance(batch, tuple):
        return tuple(_as_numpy(part) for part in batch)
    if str(getattr(batch, "dtype", "")) == "torch.bfloat16":  # NumPy has no such type.
        batch = batch.float()
    return np.asarray(batch)


def _is_plain_row(row: Any) -> bool:
    if isinstance(row, list):
        return all(np.isscalar(value) for value in row)
    return np.isscalar(row)

"""Finding the loss among the results of a compiled function."""

from __future__ import annotations

import contextlib
import enum
import sys
import weakref
from typing import Any, Callable, NamedTuple, Sequence

from ...base import losses
from .. import requested
from ..first_batch import first_batch
from . import watchdog
from .call_sites import walk
from .structure import Leaf, leaves, with_variables


class Function(NamedTuple):
    """What a library knows of a compiled function."""

    name: str  # Empty for one of the library's own, which is never a training step.
    updates: bool  # It gives new weights or gradients.
    source: Any = None  # The Python function.
    device_axes: int = 0  # 1 if each result has a leading axis over the devices.


class Library(NamedTuple):
    is_container: Callable[[Any], bool]
    axes: Callable[[Any], int | None]  # Those of a floating-point array. None for anything else.
    describe: Callable[[Any, Any, list[Leaf]], Function]  # Given a function, its arguments and its results' arrays.


class Rank(enum.IntEnum):
    """How sure it is that a value is the training loss. Only the surest are watched."""

    NONE = 0
    UPDATES = 1  # Its function gives new weights or gradients.
    NAMED = 2  # Its function is named like a training step, or it is a metric named like the loss.
    BOTH = 3  # Its function updates, and the function or the value is named as expected.


class _Place(NamedTuple):
    getters: tuple[Callable[[Any], Any], ...]  # From the entire result down to a scalar.
    type: type
    rank: Rank
    text: str


class Results:
    """Each function's results are searched once. From then on, only the place that was found is looked at."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._places: dict[tuple[int, type], _Place | None] = {}
        self._watched_rank = Rank.UPDATES

    def offer(self, function: Any, arguments: Any, result: Any) -> Any:
        """Have the loss checked. Returns it, or else another scalar among the results, or None."""
        key = id(function), type(result)
        is_new = key not in self._places
        if is_new:
            self._learn(key, function, arguments, result)
        place = self._places.get(key)
        if place is None:
            return None
        if first_batch.calls_wanted and place.rank >= self._watched_rank:
            first_batch.offer(arguments, is_in_epoch_loop=len(watchdog.loops.around(walk(sys._getframe()))) > 1)
        try:
            for get in place.getters:
                result = get(result)
        except (AttributeError, LookupError, TypeError):  # With other arguments, it returns another structure.
            return None
        if type(result) is not place.type:
            return None
        if place.rank >= self._watched_rank and not watchdog.has_named_loss:
            if watchdog.stacks_left > 0 or is_new:  # As for a step, only the first few after a tick do more.
                watchdog.saw_loss(result, watchdog.step, place.text, is_guess=True)
            else:
                watchdog.losses.note(result, watchdog.step)
        return result

    def offer_metric(self, name: str, value: Any) -> None:
        """The script has read a metric that accumulates the training loss."""
        if self._watched_rank <= Rank.NAMED and not watchdog.has_named_loss:
            watchdog.saw_loss(value, watchdog.step, f"the Keras metric {name!r}", is_guess=True)

    def _learn(self, key: tuple[int, type], function: Any, arguments: Any, result: Any) -> None:
        """The entry goes with the function, whose id may then be another's."""
        with contextlib.suppress(TypeError):  # No weak reference to it can be made.
            weakref.finalize(function, self._forget, key).atexit = False
        self._places[key] = None
        with contextlib.suppress(Exception):  # A result of any type must pass.
            arrays = list(leaves(result, self._library.is_container, self._library.axes))
            place = self._places[key] = _find(arrays, self._library.describe(function, arguments, arrays))
            if place is not None:
                self._watched_rank = max(self._watched_rank, place.rank)

    def _forget(self, key: tuple[int, type]) -> None:
        forgotten = self._places.pop(key, None)
        if forgotten is not None and forgotten.rank == self._watched_rank:
            ranks = [place.rank for place in self._places.copy().values() if place is not None]
            self._watched_rank = max([Rank.UPDATES, *ranks])


def _find(arrays: list[Leaf], function: Function) -> _Place | None:
    """The place of the loss, or else of any scalar."""
    vectors = sorted((leaf for leaf in arrays if leaf.axes <= function.device_axes + 1), key=lambda leaf: leaf.axes)
    scalars = [leaf for leaf in vectors if leaf.axes <= function.device_axes]
    loss = None
    if vectors and function.name and not requested.is_evaluation(function.name):
        loss = _choose(with_variables(vectors, function.source), function.device_axes)
    if loss is not None:
        return _place(loss, _rank(loss, function), f"{loss} of {function.name}")
    return _place(scalars[0], Rank.NONE, "") if scalars else None


def _place(leaf: Leaf, rank: Rank, text: str) -> _Place:
    return _Place(tuple(key.get for key in leaf.keys), type(leaf.value), rank, text)


def _choose(vectors: Sequence[Leaf], device_axes: int) -> Leaf | None:
    """A value that is plainly called the loss, or else the first bare scalar, or else some other kind of loss."""
    candidates = [leaf for leaf in vectors if losses.may_be_loss(_path(leaf))]
    scalars = [leaf for leaf in candidates if leaf.axes <= device_axes]
    plain = [leaf for leaf in candidates if _is_plain(leaf)]
    bare = sorted(filter(_is_bare, scalars), key=lambda leaf: not _is_named(leaf))
    qualified = [leaf for leaf in scalars if _is_named(leaf)]
    only = [leaf for leaf in scalars if len(leaf.keys) == len(scalars) == 1]
    return next(iter(plain + bare + qualified + only), None)


def _path(leaf: Leaf) -> str:
    return "/".join([*leaf.names, leaf.variable])


def _is_plain(leaf: Leaf) -> bool:
    """As in `["numbers"]["train/loss"]`, `.loss.total` or `return state, loss`."""
    return any(map(losses.is_plain, [*leaf.names[-1:], "/".join(leaf.names[-2:]), leaf.variable]))


def _is_named(leaf: Leaf) -> bool:
    return _is_plain(leaf) or losses.choose([_path(leaf)]) is not None


def _is_bare(leaf: Leaf) -> bool:
    """Whether only its position is known. `nnx.jit` puts the function's own tuple inside another."""
    is_in_inner_tuple = len(leaf.keys) == 2 and type(leaf.parent) is tuple
    return not leaf.names and (len(leaf.keys) < 2 or is_in_inner_tuple)


def _rank(loss: Leaf, function: Function) -> Rank:
    is_step = requested.is_training_step(function.name)
    if function.updates and (is_step or _is_named(loss)):
        return Rank.BOTH
    if is_step:
        return Rank.NAMED
    return Rank.UPDATES if function.updates else Rank.NONE

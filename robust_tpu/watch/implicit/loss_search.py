"""Guessing which of a compiled function's results is the training loss, so that it can be checked for NaN.

A script compiles many functions, and an evaluation's loss may rightly be NaN. So each guess gets a `Confidence`, and
only the guesses with the highest confidence so far are checked.
"""

from __future__ import annotations

import contextlib
import enum
import sys
import weakref
from typing import Any, Callable, NamedTuple, Sequence, Tuple

from ...base import loss_names
from .. import requested
from ..first_batch import first_batch
from .recorder import watchdog
from .result_tree import Leaf, leaves, with_variable_names
from .step_loops import walk

_FunctionKey = Tuple[int, type]  # A function's id, and the type of its result. It is a plain tuple for speed.


class Function(NamedTuple):
    """What a library knows of a compiled function."""

    name: str  # Empty for one of the library's own, which is never a training step.
    updates: bool  # It returns new weights or gradients.
    source: Any = None  # The Python function.
    device_axes: int = 0  # 1 if each result has a leading axis over the devices.


class Library(NamedTuple):
    """What the adapter of an array library provides for the search."""

    is_container: Callable[[Any], bool]
    axes: Callable[[Any], int | None]  # How many a floating-point array has. None for anything else.
    describe: Callable[[Any, Any, list[Leaf]], Function]  # Given a function, its arguments and its result's arrays.


class Confidence(enum.IntEnum):
    """How sure it is that a value is the training loss."""

    NONE = 0
    UPDATES = 1  # Its function returns new weights or gradients.
    NAMED = 2  # Its function is named like a training step, or it is a metric named like the loss.
    BOTH = 3  # Its function updates, and the function or the value is named as expected.


class _Guess(NamedTuple):
    """Where a function's result holds the loss. With no confidence, this may be any scalar."""

    getters: tuple[Callable[[Any], Any], ...]  # They lead from the entire result down to the value.
    value_type: type
    confidence: Confidence
    description: str

    @classmethod
    def of(cls, leaf: Leaf, confidence: Confidence, description: str) -> _Guess:
        getters = tuple(key.get for key in leaf.keys)
        return cls(getters, type(leaf.value), confidence, description)

    def extract(self, result: Any) -> Any:
        """The value, or None if the function has returned another structure, as it may with other arguments."""
        value = result
        try:
            for get in self.getters:
                value = get(value)
        except (AttributeError, LookupError, TypeError):
            return None
        if type(value) is not self.value_type:
            return None
        return value


class Results:
    """Searches each function's result once, and from then on reads only the value that it found."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._guesses: dict[_FunctionKey, _Guess | None] = {}
        self._required_confidence = Confidence.UPDATES

    def offer(self, function: Any, arguments: Any, result: Any) -> Any:
        """Have the loss in `result` checked. Returns the loss, or else another scalar of the result, or None.

        This runs after every call of a compiled function.
        """
        key = id(function), type(result)
        is_first_call = key not in self._guesses
        if is_first_call:
            self._search(key, function, arguments, result)
        guess = self._guesses.get(key)
        if guess is None:
            return None

        is_training_step = guess.confidence >= self._required_confidence
        if is_training_step and first_batch.calls_wanted:
            first_batch.offer(arguments, is_in_epoch_loop=_is_in_nested_loop())
        value = guess.extract(result)
        if value is not None and is_training_step and not watchdog.has_named_loss:
            if is_first_call or watchdog.call_searches_left > 0:
                watchdog.check_loss(value, watchdog.step, guess.description, is_guess=True)
            else:  # The fast path, once the first few calls of this tick have been examined.
                watchdog.losses.note(value, watchdog.step)
        return value

    def offer_metric(self, name: str, value: Any) -> None:
        """The script has read a metric that accumulates the training loss. Have it checked, if no guess is better."""
        if self._required_confidence <= Confidence.NAMED and not watchdog.has_named_loss:
            watchdog.check_loss(value, watchdog.step, f"the Keras metric {name!r}", is_guess=True)

    def _search(self, key: _FunctionKey, function: Any, arguments: Any, result: Any) -> None:
        """Store a guess for this function. It is dropped with the function, whose id may then be reused."""
        with contextlib.suppress(TypeError):  # No weak reference to the function can be made.
            finalizer = weakref.finalize(function, self._drop_guess, key)
            finalizer.atexit = False
        self._guesses[key] = None
        with contextlib.suppress(Exception):  # A result of any type must pass.
            arrays = list(leaves(result, self._library.is_container, self._library.axes))
            guess = _guess_loss(arrays, self._library.describe(function, arguments, arrays))
            self._guesses[key] = guess
            if guess is not None:
                self._required_confidence = max(self._required_confidence, guess.confidence)

    def _drop_guess(self, key: _FunctionKey) -> None:
        dropped = self._guesses.pop(key, None)
        if dropped is None or dropped.confidence != self._required_confidence:
            return
        remaining = self._guesses.copy().values()  # A copy, since another function may be collected meanwhile.
        confidences = [guess.confidence for guess in remaining if guess is not None]
        self._required_confidence = max([Confidence.UPDATES, *confidences])


def _is_in_nested_loop() -> bool:
    return len(watchdog.loops.around(walk(sys._getframe(1)))) > 1


def _guess_loss(arrays: list[Leaf], function: Function) -> _Guess | None:
    """A guess at the loss, or else the place of any scalar."""
    # The loss is a scalar, or a vector if the function makes several steps. Scalars come first.
    candidates = [leaf for leaf in arrays if leaf.axes <= function.device_axes + 1]
    candidates.sort(key=lambda leaf: leaf.axes)
    if not candidates:
        return None
    if function.name and not requested.is_evaluation(function.name):
        loss = _choose_loss(with_variable_names(candidates, function.source), function.device_axes)
        if loss is not None:
            return _Guess.of(loss, _confidence(loss, function), f"{loss} of {function.name}")
    if candidates[0].axes <= function.device_axes:
        return _Guess.of(candidates[0], Confidence.NONE, "")
    return None


def _choose_loss(arrays: Sequence[Leaf], device_axes: int) -> Leaf | None:
    candidates = [leaf for leaf in arrays if loss_names.may_be_loss(_full_name(leaf))]
    scalars = [leaf for leaf in candidates if leaf.axes <= device_axes]
    positional = [leaf for leaf in scalars if _is_positional(leaf)]
    by_preference = [
        *filter(_is_plainly_the_loss, candidates),
        *filter(_is_named_like_a_loss, positional),
        *positional,
        *filter(_is_named_like_a_loss, scalars),
    ]
    if by_preference:
        return by_preference[0]
    if len(scalars) == 1 and len(scalars[0].keys) == 1:  # The only scalar, at the top level, whatever its name.
        return scalars[0]
    return None


def _confidence(loss: Leaf, function: Function) -> Confidence:
    is_named_like_a_step = requested.is_training_step(function.name)
    if function.updates and (is_named_like_a_step or _is_named_like_a_loss(loss)):
        return Confidence.BOTH
    if is_named_like_a_step:
        return Confidence.NAMED
    if function.updates:
        return Confidence.UPDATES
    return Confidence.NONE


def _full_name(leaf: Leaf) -> str:
    return "/".join([*leaf.names, leaf.variable])


def _is_plainly_the_loss(leaf: Leaf) -> bool:
    """As in `["numbers"]["train/loss"]`, `.loss.total` or `return state, loss`."""
    last_name = "/".join(leaf.names[-1:])
    last_two_names = "/".join(leaf.names[-2:])
    return any(loss_names.is_plain(name) for name in (last_name, last_two_names, leaf.variable))


def _is_named_like_a_loss(leaf: Leaf) -> bool:
    """Whether it is plainly the loss, or some other kind of loss, such as `critic_loss`."""
    return _is_plainly_the_loss(leaf) or loss_names.choose([_full_name(leaf)]) is not None


def _is_positional(leaf: Leaf) -> bool:
    """Whether it is the entire result, or an item of the tuple or list that the function returns."""
    if leaf.names:
        return False
    is_in_inner_tuple = len(leaf.keys) == 2 and type(leaf.parent) is tuple  # `nnx.jit` wraps the tuple in another.
    return len(leaf.keys) < 2 or is_in_inner_tuple

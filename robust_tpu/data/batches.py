"""Batches as a function of the step: what the two datasets give to loops, tf.data, Estimators and Keras."""

from __future__ import annotations

import abc
from typing import Any, Iterator, NamedTuple

from ..base import arguments
from . import fingerprint as fingerprints


class Share(NamedTuple):
    """One host's rows of the global batch."""

    batch_size: int
    host_index: int
    host_count: int
    num_steps: int = 1  # The length of a row, in tokens. A record is one row.

    @property
    def global_rows(self) -> int:
        return self.batch_size * self.host_count

    @property
    def rows(self) -> slice:
        return slice(self.host_index * self.batch_size, (self.host_index + 1) * self.batch_size)


class Batches(abc.ABC):
    epochs: int

    @property
    @abc.abstractmethod
    def is_shuffled(self) -> bool: ...

    @abc.abstractmethod
    def per_epoch(self, share: Share) -> int:
        """Raises CorpusError if there is not enough data for one batch."""

    @abc.abstractmethod
    def fingerprint(self, share: Share) -> str: ...

    @property
    def length_argument(self) -> tuple[str, int]:
        """The name and value of the argument that decides how many batches there are."""
        return "epochs", self.epochs

    def count(self, share: Share) -> int:
        return self.epochs * self.per_epoch(share)

    def steps_left(self, share: Share, start_step: Any) -> int | None:
        """None if `start_step` is a tensor, whose value is not known yet."""
        if not isinstance(start_step, int):
            return None
        return self.count(share) - start_step

    def check_start(self, share: Share, start_step: int, saved: str | None = None) -> int:
        """`start_step`, unless it is past the end or the `saved` fingerprint is of other data."""
        arguments.integer("start_step", start_step, minimum=0)
        if saved is not None:
            fix = "Go back to the saved data and settings, or start again at step 0."
            current = self.fingerprint(share)
            fingerprints.require_same(saved, current, source="the saved fingerprint", fix=fix, step=start_step)
        count = self.count(share)
        if start_step > count:
            name, value = self.length_argument
            rule = f"past the end of the {count:,} batches that {name}={value} gives"
            arguments.refuse("start_step", start_step, rule, f"Raise {name} to continue training.")
        return int(start_step)


def hand_out(batches: Iterator[Any]) -> Iterator[Any]:
    """Every batch that reaches Python passes through here. Under a watchdog, it is wrapped to count as a heartbeat."""
    return batches


def check_host(host_index: int, host_count: int) -> tuple[int, int]:
    host = arguments.integer("host_index", host_index, minimum=0), arguments.integer("host_count", host_count)
    if host_index >= host_count:
        arguments.refuse("host_index", host_index, f"must be below host_count={host_count}", "Count from 0.")
    return host


def check_seed(seed: int) -> int:
    if arguments.integer("seed", seed, minimum=0) >= 2**64:
        arguments.refuse("seed", seed, "must be below 2**64", "Pass a smaller one.")
    return int(seed)

"""At which steps a trainer makes the extra saves that its supervisor asks for. No I/O, and no clock.

A process that trains alone goes by the time. Processes that train together must save at the same step, or they
deadlock, so they go by a plan in steps that all of them have accepted beforehand. One that has accepted a plan waits at
its first step until it learns whether the others have too.
"""

from __future__ import annotations

import collections
import json
from typing import NamedTuple, Sequence

from ..base.messages import Saving

ORDERS_FILE = "saves.json"
_MEMORY = 0.98  # The weight that the average pace keeps at each offer.
_COSTS = 3  # A first save is often slow, so the cheapest of the last few counts.


class Plan(NamedTuple):
    number: int
    from_step: int
    every: int  # Steps from one save to the next.
    is_last: bool = False  # A notice has come, so one save is due at once.


class Orders(NamedTuple):
    """What the supervisor wants now. Later releases may add fields, and change none."""

    hold_term: bool = False  # TERM must wait for a save.
    every_seconds: float | None = None  # Of training. This and the next are only for a process that trains alone.
    save_now: bool = False
    agreed: Sequence[Plan] = ()
    proposed: Plan | None = None

    def encode(self) -> bytes:
        return json.dumps({"version": 1, **self._asdict()}).encode()

    @classmethod
    def decode(cls, content: bytes) -> Orders:
        orders = cls(**{name: value for name, value in json.loads(content).items() if name in cls._fields})
        proposed = Plan(*orders.proposed) if orders.proposed else None
        return orders._replace(agreed=[Plan(*plan) for plan in orders.agreed], proposed=proposed)


class Pacer:
    """The trainer offers it steps, at each of which it could save."""

    def __init__(self) -> None:
        self.orders = Orders()
        self.step: int | None = None  # The latest offer.
        self._offered_at = self._longest_gap = 0.0
        self._is_due = self._has_saved = False  # At that step: an extra save, and any save.
        self._saved_step = 0
        self._unsaved_seconds = 0.0
        self._plan: Plan | None = None
        self._vote: tuple[int, bool] | None = None
        self._last_save: int | None = None  # The step of the save for a notice.
        self._own_save: int | None = None
        self._own_interval: int | None = None  # In steps.
        self._costs: collections.deque[float] = collections.deque(maxlen=_COSTS)
        self._pace = _Pace()

    @property
    def state(self) -> Saving:
        """`last_save` is set once the trainer has gone on from it, although it may be writing in the background."""
        rate = self._pace.steps_per_second
        return Saving(
            step=self.step,
            rate=rate,
            gap=self._pace.gap or self._longest_gap or None,
            cost=min(self._costs, default=None),
            own_interval=self._own_interval / rate if self._own_interval and rate else None,
            vote=self._vote,
            last_save=self._last_save if self._last_save != self.step else None,
        )

    def follow(self, orders: Orders) -> None:
        self.orders, proposed = orders, orders.proposed
        if proposed is not None and (self._vote is None or self._vote[0] != proposed.number):
            self._vote = proposed.number, self.step is None or self.step < proposed.from_step

    def must_wait(self, step: int) -> bool:
        """Whether the answer for this step depends on a plan that is not settled yet."""
        proposed = self.orders.proposed
        return proposed is not None and self._vote == (proposed.number, True) and step >= proposed.from_step

    def offer(self, step: int, now: float, saves_anyway: bool = False) -> bool:
        """Whether an extra save is due. A step that is offered again gets the same answer."""
        if step != self.step:
            self._advance(step, now, saves_anyway)
            self._is_due = self._decide(step)
        if self._is_due or saves_anyway:
            self._has_saved, self._saved_step = True, step
        if saves_anyway and step != self._own_save:
            self._note_own_save(step)
        return self._is_due

    def _advance(self, step: int, now: float, saves_anyway: bool) -> None:
        if self.step is None or step < self.step:  # Training begins, or another fold does.
            self._saved_step, self._own_save, self._unsaved_seconds = step, None, 0.0
        else:
            self._measure(step - self.step, now - self._offered_at, saves_anyway)
        self.step, self._offered_at, self._has_saved = step, now, False

    def _measure(self, steps: int, seconds: float, saves_anyway: bool) -> None:
        """The script's own save may come just before or after its offer, and may come with an evaluation."""
        self._longest_gap = max(self._longest_gap, seconds)
        if self._has_saved:
            self._unsaved_seconds = self._pace.gap
            if self._is_due and self._own_save != self.step and not saves_anyway:
                self._costs.append(max(seconds - self._pace.gap, 0.0))
            return
        self._unsaved_seconds += seconds
        if not saves_anyway:
            self._pace.add(steps, seconds)

    def _note_own_save(self, step: int) -> None:
        if self._own_save is not None:
            self._own_interval = step - self._own_save
        self._own_save = step

    def _decide(self, step: int) -> bool:
        plan = self._plan_at(step)
        if self.orders.save_now or (plan is not None and plan.is_last):
            if self._last_save is None:
                self._last_save = step
            return self._last_save == step
        if step == self._saved_step:
            return False
        if self.orders.every_seconds is not None:
            return self._unsaved_seconds + self._pace.gap > self.orders.every_seconds
        return plan is not None and step - self._saved_step >= plan.every

    def _plan_at(self, step: int) -> Plan | None:
        """A plan stays in force if the count begins again."""
        for plan in self.orders.agreed:
            if step >= plan.from_step and (self._plan is None or plan.number > self._plan.number):
                self._plan = plan
        return self._plan


class _Pace:
    """Averages over the recent offers with no save between them."""

    def __init__(self) -> None:
        self._offers = self._steps = self._seconds = 0.0
        self._is_warm = False

    @property
    def gap(self) -> float:
        """Seconds from one offer to the next. 0 until that is known."""
        return self._seconds / self._offers if self._offers else 0.0

    @property
    def steps_per_second(self) -> float | None:
        return self._steps / self._seconds if self._seconds else None

    def add(self, steps: int, seconds: float) -> None:
        if self._is_warm:  # The first may include compiling.
            self._offers = self._offers * _MEMORY + 1
            self._steps = self._steps * _MEMORY + steps
            self._seconds = self._seconds * _MEMORY + seconds
        self._is_warm = True

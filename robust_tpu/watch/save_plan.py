"""At which steps a trainer makes the extra saves that its supervisor asks for. No I/O, and no clock.

A process that trains alone goes by the time. Processes that train together must save at the same step, or they
deadlock, so they go by a plan in steps that all of them have accepted beforehand. One that has accepted a plan waits at
its first step until it learns whether the others have too.
"""

from __future__ import annotations

import collections
import json
from typing import NamedTuple, Sequence

from ..base.messages import Saving, from_fields

ORDERS_FILE = "saves.json"
_DECAY = 0.98  # The weight that the average pace keeps at each offer.
_COSTS_KEPT = 3  # A first save is often slow, so the cheapest of the last few counts.


class Plan(NamedTuple):
    """When processes that train together save."""

    number: int  # A later plan has a higher number.
    from_step: int
    every: int  # Steps from one save to the next.
    is_last: bool = False  # A preemption notice has come, so one save is due at once.


class Orders(NamedTuple):
    """What the supervisor wants now. Later releases may add fields, and change none."""

    hold_term: bool = False  # TERM must wait for a save.
    # For a process that trains alone.
    every_seconds: float | None = None  # Of training.
    save_now: bool = False
    # For processes that train together.
    agreed: Sequence[Plan] = ()
    proposed: Plan | None = None

    def encode(self) -> bytes:
        return json.dumps({"version": 1, **self._asdict()}).encode()

    @classmethod
    def decode(cls, content: bytes) -> Orders:
        orders = from_fields(cls, json.loads(content))  # Its plans are still plain lists.
        agreed = [Plan(*plan) for plan in orders.agreed]
        proposed = Plan(*orders.proposed) if orders.proposed else None
        return orders._replace(agreed=agreed, proposed=proposed)


class _Vote(NamedTuple):
    """This process's answer to a proposed plan."""

    plan: int  # The plan's number.
    accepts: bool


class Pacer:
    """Decides when an extra save is due. The trainer offers it each step at which it could save.

    An extra save is one that the supervisor asks for. The script's own saves come in addition.
    """

    def __init__(self) -> None:
        self.orders = Orders()
        self._plan: Plan | None = None  # The plan in force.
        self._vote: _Vote | None = None

        # The latest offer.
        self.step: int | None = None
        self._offered_at = 0.0
        self._is_extra_save_due = False
        self._is_saved = False  # There is a save of either kind at that step.

        # The saves so far.
        self._saved_step = 0  # That of the latest save of either kind, or else the first that was offered.
        self._unsaved_seconds = 0.0  # Of training, since then.
        self._notice_step: int | None = None  # That of the save for a preemption notice.
        self._own_save_step: int | None = None
        self._own_interval_steps: int | None = None

        self._costs: collections.deque[float] = collections.deque(maxlen=_COSTS_KEPT)
        self._pace = _OfferPace()
        self._longest_gap = 0.0  # Seconds between two offers. It stands in until the pace is known.

    @property
    def state(self) -> Saving:
        """`last_save` is set once the trainer has gone on from it, although it may be writing in the background."""
        rate = self._pace.steps_per_second
        own_interval = None
        if self._own_interval_steps and rate:
            own_interval = self._own_interval_steps / rate
        last_save = None if self._notice_step == self.step else self._notice_step
        return Saving(
            step=self.step,
            rate=rate,
            gap=self._pace.gap or self._longest_gap or None,
            cost=min(self._costs, default=None),
            own_interval=own_interval,
            vote=self._vote,
            last_save=last_save,
        )

    def follow(self, orders: Orders) -> None:
        """Take new orders, and vote on a new proposal. It is accepted unless its first step has been reached."""
        self.orders = orders
        proposed = orders.proposed
        if proposed is None:
            return
        if self._vote is None or self._vote.plan != proposed.number:
            accepts = self.step is None or self.step < proposed.from_step
            self._vote = _Vote(proposed.number, accepts)

    def must_wait(self, step: int) -> bool:
        """Whether the answer for this step depends on a plan that is not settled yet."""
        proposed = self.orders.proposed
        if proposed is None:
            return False
        return self._vote == _Vote(proposed.number, accepts=True) and step >= proposed.from_step

    def offer(self, step: int, now: float, saves_anyway: bool = False) -> bool:
        """Whether an extra save is due. A step that is offered again gets the same answer.

        `saves_anyway` says that the script makes a save of its own at this step.
        """
        if step != self.step:
            self._advance(step, now, saves_anyway)
            self._is_extra_save_due = self._decide(step)
        if self._is_extra_save_due or saves_anyway:
            self._is_saved = True
            self._saved_step = step
        if saves_anyway and step != self._own_save_step:
            if self._own_save_step is not None:
                self._own_interval_steps = step - self._own_save_step
            self._own_save_step = step
        return self._is_extra_save_due

    def _advance(self, step: int, now: float, saves_anyway: bool) -> None:
        if self.step is None or step < self.step:  # Training begins, or another fold does.
            self._saved_step = step
            self._own_save_step = None
            self._unsaved_seconds = 0.0
        else:
            self._measure_gap(step - self.step, now - self._offered_at, saves_anyway)
        self.step = step
        self._offered_at = now
        self._is_saved = False

    def _measure_gap(self, steps: int, seconds: float, saves_anyway: bool) -> None:
        """Learn the pace, or the cost of an extra save, from the time since the previous offer.

        A gap beside one of the script's own saves tells neither. That save may come just before or after its offer,
        and may come with an evaluation.
        """
        self._longest_gap = max(self._longest_gap, seconds)
        if self._is_saved:
            self._unsaved_seconds = self._pace.gap
            is_beside_own_save = saves_anyway or self._own_save_step == self.step
            if self._is_extra_save_due and not is_beside_own_save:
                self._costs.append(max(seconds - self._pace.gap, 0.0))
        else:
            self._unsaved_seconds += seconds
            if not saves_anyway:
                self._pace.add(steps, seconds)

    def _decide(self, step: int) -> bool:
        plan = self._update_plan(step)
        has_notice = self.orders.save_now or (plan is not None and plan.is_last)
        if has_notice:  # One last save is due, and no other after it.
            if self._notice_step is None:
                self._notice_step = step
            return self._notice_step == step
        if step == self._saved_step:
            return False
        if self.orders.every_seconds is not None:
            return self._unsaved_seconds + self._pace.gap > self.orders.every_seconds
        return plan is not None and step - self._saved_step >= plan.every

    def _update_plan(self, step: int) -> Plan | None:
        """Put the latest plan that `step` has reached in force. It stays so if the step count begins again."""
        for plan in self.orders.agreed:
            is_newer = self._plan is None or plan.number > self._plan.number
            if is_newer and step >= plan.from_step:
                self._plan = plan
        return self._plan


class _OfferPace:
    """Averages over the recent offers with no save between them."""

    def __init__(self) -> None:
        # Sums that decay.
        self._offers = 0.0
        self._steps = 0.0
        self._seconds = 0.0
        self._has_skipped_first_gap = False

    @property
    def gap(self) -> float:
        """Seconds from one offer to the next. 0 until that is known."""
        if not self._offers:
            return 0.0
        return self._seconds / self._offers

    @property
    def steps_per_second(self) -> float | None:
        if not self._seconds:
            return None
        return self._steps / self._seconds

    def add(self, steps: int, seconds: float) -> None:
        if not self._has_skipped_first_gap:  # It may include compiling.
            self._has_skipped_first_gap = True
            return
        self._offers = self._offers * _DECAY + 1
        self._steps = self._steps * _DECAY + steps
        self._seconds = self._seconds * _DECAY + seconds

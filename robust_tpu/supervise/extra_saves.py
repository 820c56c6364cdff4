"""`--save-every` and `--save-on-notice`: when the supervisor asks the command for a checkpoint. No I/O.

Where several processes train together, `save_agreement.py` makes them save at the same steps.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from ..base.messages import Saving
from ..model_dir.attempts import Attempt, Outcome
from ..model_dir.status import Timing
from ..watch.options import AUTO
from ..watch.save_plan import Orders
from .processes import Process
from .save_agreement import LONGEST_TOLERATED, Agreement, Ballot, Coordinator
from .settings import RunSettings
from .state import AttemptState

_SHORTEST_AUTO_SECONDS = 60.0  # Also the interval until a save has been timed.
_PRIOR_SECONDS = 8 * 3600.0  # Before its history says otherwise, a job is taken to have failed once in this time.
_TIMING_ON_ONE_HOST = Timing(poll=0.1, keepalive=0.2, silence=10.0)


class SaveRequests:
    """What the supervisor asks of one attempt's processes, and what it tells the other hosts about them."""

    def __init__(self, state: AttemptState, settings: RunSettings) -> None:
        self._state = state
        self._settings = settings
        self._history = History.of(state.start.past.attempts)
        self._agreement = Agreement()
        self._coordinator = Coordinator(_TIMING_ON_ONE_HOST)

    def revise_orders(self, now: float) -> Orders:
        """Bring the agreement up to date, and return the orders for the command's processes."""
        hold_term = self._settings.save_on_notice
        if self._settings.is_on_pod:  # The pod's leader coordinates.
            self._agreement = self._state.pod.saves
        elif self._has_single_trainer():  # No agreement is needed.
            return Orders(hold_term=hold_term, every_seconds=self._interval(now), save_now=self._wants_last_save)
        else:
            self._agreement = self._coordinator.revise(self._agreement, [self.ballot(now)], now)
        return Orders(hold_term=hold_term, agreed=self._agreement.agreed, proposed=self._agreement.proposed)

    def ballot(self, now: float) -> Ballot:
        savers = self._state.savers
        trainer = self._state.saving
        return Ballot(
            voters=len(savers),
            processes=trainer.processes,
            step=trainer.step,
            rate=trainer.rate,
            every=self._interval_in_steps(trainer, now),
            wants_last=self._wants_last_save,
            accepted=min((_plan_voted_on(saver, accepted=True) for saver in savers), default=0),
            rejected=max((_plan_voted_on(saver, accepted=False) for saver in savers), default=0),
        )

    @property
    def _wants_last_save(self) -> bool:
        return self._settings.save_on_notice and self._state.term_at is not None

    def _has_single_trainer(self) -> bool:
        savers = self._state.savers
        return len(savers) == 1 and savers[0].step is not None and savers[0].processes == 1

    def _interval(self, now: float) -> float | None:
        if self._settings.save_every is None:
            return None
        history = self._history.followed_by(self._state.saving, now)
        seconds = between_saves(self._settings.save_every, history)
        return float(f"{seconds:.3g}")  # Rounded, so that the orders rarely change.

    def _interval_in_steps(self, trainer: Saving, now: float) -> int | None:
        seconds = self._interval(now)
        if seconds is None or trainer.rate is None:
            return None
        if self._settings.save_every != AUTO:  # The user's interval must hold even for a plan that has grown too long.
            seconds /= LONGEST_TOLERATED
        return max(int(seconds * trainer.rate), 1)


def _plan_voted_on(saver: Saving, accepted: bool) -> int:
    """The number of the latest plan, if the process has voted on it in that way. Otherwise 0."""
    if saver.vote is None:
        return 0
    number, has_accepted = saver.vote
    return number if has_accepted == accepted else 0


def awaits_last_save(state: AttemptState, settings: RunSettings, now: float) -> bool:
    """Whether the attempt must go on for the save that a notice, on this host or another, has asked for."""
    noticed_at = state.term_at
    if state.pod.has_ended:
        if not state.pod.saves.has_last:
            return False
        if noticed_at is None:
            noticed_at = state.pod_changed_at
    if noticed_at is None or now - noticed_at > settings.exit_timeout:
        return False
    return any(_owes_last_save(process, settings) for process in state.running)


def _owes_last_save(process: Process, settings: RunSettings) -> bool:
    saving = process.beat.saving
    if saving is None or saving.step is None or saving.last_save is not None:
        return False
    lifecycle = process.beat.lifecycle
    if process.script_has_ended or lifecycle.trained:
        return False
    seconds_to_next_chance = saving.gap or math.inf
    own_handler_is_faster = lifecycle.handles_term and seconds_to_next_chance > settings.exit_timeout / 3
    return not own_handler_is_faster


class History(NamedTuple):
    """What a job's attempts have measured about its failures and its saves."""

    seconds: float
    failures: int  # The endings that lost the steps since the last save.
    cost: float | None  # For how long an extra save holds up the steps.
    own_interval: float | None  # The time between two of the script's own saves.

    @classmethod
    def of(cls, attempts: Sequence[Attempt]) -> History:
        failures = 0
        cost = None
        own_interval = None
        for attempt in attempts:
            if attempt.outcome != Outcome.FINISHED and attempt.saved_on_notice is None:
                failures += 1
            if attempt.save_seconds is not None:
                cost = attempt.save_seconds
            if attempt.own_save_interval is not None:
                own_interval = attempt.own_save_interval
        return cls(sum(attempt.seconds for attempt in attempts), failures, cost, own_interval)

    def followed_by(self, saving: Saving, seconds: float) -> History:
        """This history, with what the current attempt has measured in so many seconds."""
        cost = self.cost if saving.cost is None else saving.cost
        own_interval = saving.own_interval or self.own_interval
        return History(self.seconds + seconds, self.failures, cost, own_interval)

    @property
    def between_failures(self) -> float:
        return (self.seconds + _PRIOR_SECONDS) / (self.failures + 1)


def between_saves(save_every: float | str, history: History) -> float:
    """The seconds of training to allow between two saves. Saving never takes more than half of the time."""
    if save_every != AUTO:
        cost = history.cost or 0.0
        return max(float(save_every) - cost, cost)
    if history.cost is None:
        return _SHORTEST_AUTO_SECONDS
    best = max(youngs_interval(history.cost, history.between_failures), history.cost, _SHORTEST_AUTO_SECONDS)
    if history.own_interval is None:
        return best
    # A quarter of a part is taken off, so that no extra save comes just before one of the script's own.
    return history.own_interval / (_count_parts(history.own_interval, best) - 0.25)


def youngs_interval(cost: float, between_failures: float) -> float:
    """The interval at which saving and redoing steps together take the least time.

    >>> round(youngs_interval(cost=40, between_failures=6 * 3600) / 60)
    22
    """
    return math.sqrt(2 * cost * between_failures)


def _count_parts(own_interval: float, best: float) -> int:
    """Into how many equal parts to cut the script's own interval, so that each part is close to the `best` interval."""
    ideal = own_interval / best
    fewer = max(int(ideal), 1)
    # Intervals of `best` * x and `best` / x waste the same time, so the geometric mean decides the rounding.
    if ideal**2 > fewer * (fewer + 1):
        return fewer + 1
    return fewer

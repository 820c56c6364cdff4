"""How much training to allow between two saves. No I/O."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from ..base.messages import Saving
from ..model_dir.attempts import Attempt, Outcome
from ..watch.options import AUTO

SHORTEST_AUTO = 60.0  # Also the interval until a save has been timed.
_PRIOR_SECONDS = 8 * 3600.0  # Before its history says otherwise, a job is taken to have failed once in this time.


class History(NamedTuple):
    """What a job's earlier attempts have measured."""

    seconds: float
    failures: int  # Those that lost the steps since the last save.
    cost: float | None
    own_interval: float | None

    @classmethod
    def of(cls, attempts: Sequence[Attempt]) -> History:
        failures = [one for one in attempts if one.outcome != Outcome.FINISHED and one.saved_on_notice is None]
        costs = [one.save_seconds for one in attempts if one.save_seconds is not None]
        intervals = [one.own_save_interval for one in attempts if one.own_save_interval is not None]
        seconds = sum(one.seconds for one in attempts)
        return cls(seconds, len(failures), costs[-1] if costs else None, intervals[-1] if intervals else None)

    def followed_by(self, saving: Saving, seconds: float) -> History:
        """With what the current attempt has measured in so many seconds."""
        cost = self.cost if saving.cost is None else saving.cost
        return History(self.seconds + seconds, self.failures, cost, saving.own_interval or self.own_interval)

    @property
    def between_failures(self) -> float:
        return (self.seconds + _PRIOR_SECONDS) / (self.failures + 1)


def between_saves(save_every: float | str, history: History) -> float:
    """Saving never takes more than half of the time, whatever was asked for."""
    cost = history.cost
    if save_every != AUTO:
        return max(float(save_every) - (cost or 0.0), cost or 0.0)
    if cost is None:
        return SHORTEST_AUTO
    best = max(youngs_interval(cost, history.between_failures), cost, SHORTEST_AUTO)
    if history.own_interval is None:
        return best
    # A quarter is taken off, so that no extra save comes just before one of the script's own.
    return history.own_interval / (_parts(history.own_interval, best) - 0.25)


def youngs_interval(cost: float, between_failures: float) -> float:
    """The interval at which saving and redoing steps together take the least time.

    >>> round(youngs_interval(cost=40, between_failures=6 * 3600) / 60)
    22
    """
    return math.sqrt(2 * cost * between_failures)


def _parts(own_interval: float, best: float) -> int:
    """Into how many equal parts to cut the script's own interval. The waste is alike at `best` * x and `best` / x."""
    fewer = max(int(own_interval / best), 1)
    is_more_better = (own_interval / best) ** 2 > fewer * (fewer + 1)
    return fewer + is_more_better

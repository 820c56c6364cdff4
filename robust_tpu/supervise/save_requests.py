"""What the supervisor asks of its own command's processes, and what it tells the other hosts about them. No I/O."""

from __future__ import annotations

from ..base.messages import Saving
from ..model_dir.status import Timing
from ..watch.options import AUTO
from ..watch.save_plan import Orders
from . import save_interval
from .save_agreement import Agreement, Ballot, Coordinator
from .settings import RunSettings
from .state import AttemptState

_ON_ONE_HOST = Timing(poll=0.1, keepalive=0.2, silence=10.0)
_MARGIN = 1.1  # A plan in steps may last this much longer than was wanted before it is replaced.


class Requests:
    """Those of one attempt."""

    def __init__(self, state: AttemptState, settings: RunSettings) -> None:
        self._state, self._settings = state, settings
        self._history = save_interval.History.of(state.start.past.attempts)
        self._agreement, self._coordinator = Agreement(), Coordinator(_ON_ONE_HOST)

    def orders(self, now: float) -> Orders:
        orders = Orders(hold_term=self._settings.save_on_notice)
        if self._settings.host.total > 1:
            self._agreement = self._state.pod.saves
        elif self._trains_alone():
            return orders._replace(every_seconds=self._interval(now), save_now=self._wants_last)
        else:
            self._agreement = self._coordinator.revise(self._agreement, [self.ballot(now)], now)
        return orders._replace(agreed=self._agreement.agreed, proposed=self._agreement.proposed)

    def ballot(self, now: float) -> Ballot:
        followers, trainer = self._state.followers, self._state.saving
        votes = [follower.vote or (0, True) for follower in followers]
        return Ballot(
            voters=len(followers),
            processes=trainer.processes,
            step=trainer.step,
            rate=trainer.rate,
            every=self._interval_in_steps(trainer, now),
            wants_last=self._wants_last,
            accepted=min((number if accepts else 0 for number, accepts in votes), default=0),
            rejected=max((number for number, accepts in votes if not accepts), default=0),
        )

    @property
    def _wants_last(self) -> bool:
        return self._settings.save_on_notice and self._state.term_at is not None

    def _trains_alone(self) -> bool:
        followers = self._state.followers
        return len(followers) == 1 and followers[0].step is not None and followers[0].processes == 1

    def _interval(self, now: float) -> float | None:
        if self._settings.save_every is None:
            return None
        history = self._history.followed_by(self._state.saving, now)
        seconds = save_interval.between_saves(self._settings.save_every, history)
        return float(f"{seconds:.3g}")  # Rounded, so that it rarely changes.

    def _interval_in_steps(self, trainer: Saving, now: float) -> int | None:
        seconds = self._interval(now)
        if seconds is None or trainer.rate is None:
            return None
        if self._settings.save_every != AUTO:
            seconds /= _MARGIN
        return max(int(seconds * trainer.rate), 1)


def awaits_last_save(state: AttemptState, settings: RunSettings, now: float) -> bool:
    """Whether the attempt must go on for the save that a notice, on this host or another, has asked for."""
    if state.pod.has_ended and not state.pod.saves.has_last:
        return False
    since = state.pod_changed_at if state.term_at is None and state.pod.has_ended else state.term_at
    if since is None or now - since > settings.exit_timeout:
        return False
    for process in state.running:
        saving, lifecycle = process.beat.saving or Saving(), process.beat.lifecycle
        can_save = saving.step is not None and not process.script_has_ended and not lifecycle.trained
        own_handler_is_faster = lifecycle.handles_term and (saving.gap or float("inf")) > settings.exit_timeout / 3
        if can_save and saving.last_save is None and not own_handler_is_faster:
            return True
    return False

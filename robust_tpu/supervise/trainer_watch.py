"""For an evaluator's supervisor: whether the supervised job that saves the checkpoints has given up."""

from __future__ import annotations

from ..base.failures import printable
from ..model_dir import status
from ..model_dir.attempts import Outcome
from ..model_dir.folder import ModelFolder
from ..model_dir.status import HostStatus
from .events import TrainerStatus

_MOST_RUNS = 20


class TrainerWatch:
    """The trainer is the job that wrote its status last, of those that are not evaluators."""

    def __init__(self, folder: ModelFolder) -> None:
        self.status = TrainerStatus(None, False)
        self._folder, self._at_start = folder, folder.statuses
        self._evaluators: set[str] = set()
        self._last_read: object = None

    def refresh(self) -> None:
        """Go by the folder's latest listing."""
        statuses = self._folder.host_statuses
        names = sorted(set(statuses) - self._evaluators, key=lambda name: statuses[name].written, reverse=True)
        for name in names[:_MOST_RUNS]:
            if self._last_read == (name, statuses[name]):
                return
            host = status.read(HostStatus, self._folder.path, name)
            if host is not None and host.evaluator:
                self._evaluators.add(name)
            elif host is not None:
                self._last_read = name, statuses[name]
                why = printable(host.cause) if _has_given_up(host) else None
                self.status = TrainerStatus(why, is_recent=statuses[name] != self._at_start.get(name))
                return
        self.status = TrainerStatus(None, False)


def _has_given_up(host: HostStatus) -> bool:
    """A pod may go on without a host that has left before its verdict."""
    has_ended = host.supervised and host.state == status.EXITED and (host.host_count == 1 or host.final)
    return has_ended and host.outcome not in (Outcome.FINISHED, Outcome.INTERRUPTED)

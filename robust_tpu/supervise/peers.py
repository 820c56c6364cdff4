"""A supervisor's link to the other hosts of its job: the status that it publishes, and its view of theirs."""

from __future__ import annotations

import abc

from ..model_dir.status import HostStatus, StatusWriter
from .events import PodView


class Peers(abc.ABC):
    """`NoPeers` implements this for a single host, and the `pod` package for several."""

    @property
    @abc.abstractmethod
    def status(self) -> HostStatus:
        """This host's own status."""

    @property
    def leads(self) -> bool:
        """Whether this host speaks for the job, and so runs --on-event."""
        return True

    @property
    def view(self) -> PodView:
        """What is known of the other hosts."""
        return PodView()

    def may_repair(self) -> bool:
        """Whether this host may move checkpoints. Ask right before each move."""
        return True

    @abc.abstractmethod
    def start_writing(self) -> None:
        """From now on, keep this host's status in the model folder. Further calls do nothing."""

    @abc.abstractmethod
    def update_status(self, **fields: object) -> None:
        """Change some fields of this host's status."""

    @abc.abstractmethod
    def close(self, **fields: object) -> None:
        """Write the status a last time, with those fields."""


class NoPeers(Peers):
    """For a job on one host."""

    def __init__(self, model_dir: str) -> None:
        self._writer = StatusWriter(model_dir, HostStatus())

    @property
    def status(self) -> HostStatus:
        return self._writer.status

    def start_writing(self) -> None:
        self._writer.start()

    def update_status(self, **fields: object) -> None:
        self._writer.update(**fields)

    def close(self, **fields: object) -> None:
        self._writer.close(**fields)

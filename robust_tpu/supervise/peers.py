"""An attempt's own status, and what it needs to know about the other hosts."""

from __future__ import annotations

import abc

from ..model_dir.status import HostStatus, StatusWriter
from .events import PodView


class Peers(abc.ABC):
    @property
    @abc.abstractmethod
    def status(self) -> HostStatus: ...

    @property
    def leads(self) -> bool:
        return True

    @property
    def view(self) -> PodView:
        return PodView()

    def may_repair(self) -> bool:
        """Asked right before a checkpoint is set aside."""
        return True

    @abc.abstractmethod
    def start_writing(self) -> None: ...

    @abc.abstractmethod
    def update_status(self, **fields: object) -> None: ...

    @abc.abstractmethod
    def close(self, **fields: object) -> None: ...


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

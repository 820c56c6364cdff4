"""An attempt's own status, and what it needs to know about the other hosts."""

from __future__ import annotations

from ..model_dir.status import HostStatus, StatusWriter


class Peers:
    """The single-host case, with no peers. A pod's `Member` overrides the properties."""

    def __init__(self, writer: StatusWriter) -> None:
        self._writer = writer

    @property
    def status(self) -> HostStatus:
        return self._writer.status

    @property
    def leads(self) -> bool:
        return True

    @property
    def have_ended(self) -> bool:
        """Whether this attempt must end because another host's has."""
        return False

    @property
    def are_busy(self) -> bool:
        """Whether another host compiles, saves or evaluates, so that this one's step may have to wait."""
        return False

    @property
    def one_has_finished(self) -> bool:
        return False

    @property
    def are_running(self) -> bool:
        return False

    def start_writing(self) -> None:
        self._writer.start()

    def update_status(self, **fields: object) -> None:
        self._writer.update(**fields)

    def close(self, **fields: object) -> None:
        self._writer.close(**fields)

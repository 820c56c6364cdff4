"""How a watchdog tells observers outside the process that it is alive, and how long it will wait."""

from __future__ import annotations

from typing import Callable, NamedTuple


class Heartbeat(NamedTuple):
    """Sent several times a second by an armed watchdog. They stop when the process is frozen or the GIL is held."""

    watchdog: int  # Tells apart the watchdogs of one process.
    armed: bool  # False in a watchdog's last heartbeat.
    phase: str
    step: int | None
    seconds_left: float  # Until the deadline: negative past it, and infinite while time does not count.


# Each is called on the watchdog's own thread.
subscribers: list[Callable[[Heartbeat], None]] = []

"""Keeping this host's status up to date through one attempt."""

from __future__ import annotations

import os
import time

from ..adapters.uncaught import is_own_function
from ..base import causes, storage
from ..base.deadline import Clock
from ..base.heartbeat import Heartbeat
from ..base.stacks import Stacks
from ..model_dir import status
from ..model_dir.folder import ModelFolder
from ..watch import diagnosis
from ..watch.vitals import Vitals
from . import policy
from .endings import Ending
from .peers import Peers

STUCK_SECONDS = 1.0  # Short of any deadline, but long enough to tell a blocked host from a busy one.
_EMPTY_FOLDER_SECONDS = 3.0


class StatusReporter:
    def __init__(self, peers: Peers, folder: ModelFolder, clock: Clock, reached: int | None) -> None:
        self._peers, self._folder, self._clock = peers, folder, clock
        self.vitals = Vitals(clock, reached)
        self.blocked: causes.Cause | None = None  # What the supervisor saw, where no watchdog has said.
        self._blocked_at: str | None = None
        self._last_phase: str | None = None

    def begin(self) -> None:
        no_ending = {"outcome": None, "cause": "", "exit_code": None, "bystander": False}
        self._peers.update_status(state=status.RUNNING, started_at=time.time(), **no_ending, **self.vitals.fields())

    def update(self, **fields: object) -> None:
        beat = self.vitals.beat
        is_ending = beat.error or beat.held_by or self.vitals.has_stalled or self.vitals.idle < STUCK_SECONDS
        self._last_phase = beat.phase or (self._last_phase if is_ending else None)
        self._peers.update_status(**self.vitals.fields(), **fields)
        if self._may_write():
            self._peers.start_writing()

    def note_stacks(self, dump: Stacks) -> None:
        """Take from the command's stacks where it is blocked."""
        stack = next(iter(dump.values()), [])
        cause = causes.INPUT if diagnosis.awaits_input(dump) else diagnosis.cause_in(stack)
        self.blocked = (
            diagnosis.cause_of_freeze(dump)
            or self.blocked
            or cause
            or (causes.PEER if diagnosis.awaits_devices(stack) else causes.UNKNOWN)
        )
        own = [frame for frame in stack if os.path.isabs(frame.file) and is_own_function(frame.file, frame.function)]
        self._blocked_at = f"in {own[-1].function}, line {own[-1].line}" if own else None

    def announce(self, ending: Ending) -> None:
        """The other hosts need not wait until this one's processes are gone."""
        failure, said = ending.failure or Heartbeat(0), self._peers.status.stall_code
        seen = self.blocked.code if self.blocked else None
        self._peers.update_status(
            state=status.ENDING,
            phase=self._last_phase,
            outcome=ending.outcome,
            cause=ending.cause,
            exit_code=ending.exit_code,
            bystander=ending.bystander,
            error_kind=failure.kind,
            error_place=failure.place,
            stall_code=(seen or said) if said in (None, causes.UNKNOWN.code) else said,
            stall_place=failure.place.partition(" ")[2] if failure.place else self._blocked_at,
        )

    def end(self, ending: Ending) -> None:
        has_waited = ending.outcome == policy.FAILED and self._peers.status.is_stepping  # Until its peer was lost.
        if (has_waited or ending.outcome in (policy.STALLED, policy.PREEMPTED)) and self.vitals.idle > STUCK_SECONDS:
            self.vitals.end_in_stall()
        fields = self.vitals.fields()
        self._peers.update_status(state=status.ENDED, split=fields["split"], spans=fields["spans"])

    def _may_write(self) -> bool:
        """A script may insist on making the model folder itself, or on finding it empty."""
        if self._folder.listing or self.vitals.beat.step is not None:
            return True
        path = self._folder.path
        return self._clock() > _EMPTY_FOLDER_SECONDS and (storage.is_remote(path) or os.path.isdir(path))

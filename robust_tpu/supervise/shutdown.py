"""Ending a command's processes, with no time wasted on those that TERM neither ends nor lets save."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Callable

from ..base.deadline import Deadline
from ..base.messages import Heartbeat
from ..base.output import log
from ..base.process_tree import ProcessTree
from ..base.stacks import Stacks
from ..watch import diagnosis
from .sources import CommandSource

_FIRST_LOOK_SECONDS, _LOOK_SECONDS = 2.0, 1.0


def can_still_save(beat: Heartbeat, stacks: Stacks, has_lost_peers: bool) -> bool:
    """Whether a process that has outlived TERM may yet make use of its time."""
    threads = list(stacks.values())
    awaits_peers = any(map(diagnosis.meeting_in, threads)) or diagnosis.awaits_devices(threads[0] if threads else [])
    if has_lost_peers and awaits_peers:
        return False
    may_have_handler = beat.lifecycle.handles_term is not False
    return may_have_handler or beat.lifecycle.unsaved is not None or any(map(diagnosis.is_saving, threads))


class Shutdown:
    """For a command that has been sent TERM."""

    def __init__(self, tree: ProcessTree, command: CommandSource, is_writing: Callable[[], bool]) -> None:
        self._tree, self._command, self._is_writing = tree, command, is_writing

    def kill_the_idle(self, grace: Deadline, has_lost_peers: bool, hurry: Callable[[], bool]) -> None:
        """Until the grace is over, kill each guarded Python that two looks in a row find unable to save."""
        idle: set[int] = set()
        pause = _FIRST_LOOK_SECONDS
        while not self._tree.wait_for_all(min(pause, grace.left), hurry):
            if grace.expired or hurry():
                return
            idle_before, idle = idle, self._find_idle(has_lost_peers)
            for pid in idle & idle_before:
                log.warning("Killing process %d, which ignores TERM and is not saving.", pid)
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            pause = _LOOK_SECONDS

    def _find_idle(self, has_lost_peers: bool) -> set[int]:
        if self._is_writing():
            return set()
        beats, stacks = self._command.latest_heartbeats(), self._command.read_stacks().by_process
        return {pid for pid, beat in beats.items() if not can_still_save(beat, stacks[pid], has_lost_peers)}

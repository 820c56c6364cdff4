"""One run of the command: the loop that feeds events to the attempt's state, and carries out what the judge decides."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Callable, Iterable, Iterator

from ..base import stacks, storage
from ..base.deadline import AwakeClock
from ..base.output import log
from ..base.process_tree import ProcessTree
from ..model_dir import status
from ..model_dir.attempts import Outcome
from ..model_dir.folder import ModelFolder
from . import attempt_records, events, judge
from .channel import Channel
from .cloud.tpu import CloudTpu
from .extra_saves import SaveRequests
from .outcomes import Ending
from .peers import Peers
from .settings import RunSettings
from .shutdown import Shutdown, signal_process
from .signals import Signals
from .sources import CommandSource, FolderSource
from .state import AttemptState

_TICK_SECONDS = 0.1
_EMPTY_FOLDER_SECONDS = 3.0  # The script gets this long to find the model folder empty.


class AttemptRunner:
    """Runs the command once. `seconds` is the attempt's time so far, without any suspension."""

    def __init__(
        self, state: AttemptState, settings: RunSettings, folder: ModelFolder, peers: Peers, signals: Signals
    ) -> None:
        self.seconds = 0.0
        self._state = state
        self._settings = settings
        self._folder = folder
        self._peers = peers
        self._signals = signals
        self._clock = AwakeClock()
        self._save_requests = SaveRequests(state, settings)

    def run(self, tpu: CloudTpu | None, on_update: Callable[[AttemptState, float], None]) -> Ending:
        """`on_update` is called with the state and the time after each batch of events."""
        with self._running_command(tpu):
            action: events.Action = events.Wait()
            while True:
                self._apply(self._perform_and_poll(action))
                self._publish_state()
                on_update(self._state, self.seconds)
                result = judge.judge(self._state, self._settings, self.seconds)
                if isinstance(result, Ending):
                    return self._end(result)
                action = result

    def apply_last_changes(self) -> None:
        """Apply what the listings of the folder have found since the attempt ended."""
        for event in self._files.poll():
            self._state.apply(event, self.seconds)

    @contextlib.contextmanager
    def _running_command(self, tpu: CloudTpu | None) -> Iterator[None]:
        """Start the command and the sources of its events, and close them afterwards."""
        settings = self._settings
        with contextlib.ExitStack() as stack:
            self._channel = Channel(settings.options)
            stack.callback(self._channel.close)
            self._folder.changes.clear()
            self._request_saves()  # A Python follows orders only if there are some when it starts.
            tree = ProcessTree(settings.command, self._channel.environment(), str(self._channel.folder))
            stack.callback(tree.close)
            stack.enter_context(self._signals.forwarded_to(tree, holds_term=settings.save_on_notice))
            self._command = CommandSource(tree, self._channel, self._signals)
            self._files = FolderSource(self._folder, settings, tree, self._peers)
            stack.enter_context(self._files.poller)
            self._preemption = stack.enter_context(tpu.poll_preemption()) if tpu else None
            self._shutdown = Shutdown(tree, self._command, self._files, self._state, settings, self._signals)
            self._apply([events.Started(tree.pid)])
            self._publish_state()
            yield

    def _apply(self, new_events: Iterable[events.Event]) -> None:
        for event in new_events:
            self.seconds = self._clock()
            self._state.apply(event, self.seconds)

    def _perform_and_poll(self, action: events.Action) -> Iterator[events.Event]:
        """Carry out the action. Yields its answer, and then whatever else has happened."""
        if isinstance(action, events.ReadStacks):
            yield self._command.read_stacks()
            return  # Asking for stacks wakes a stopped process, whose next heartbeat must not undo the verdict.
        wait_seconds = _TICK_SECONDS
        if isinstance(action, events.ListFolder):
            yield from self._files.list_now()
            wait_seconds = 0.0
        elif isinstance(action, events.Release):
            yield self._release(action.pid)
        elif isinstance(action, events.Kill):
            signal_process(action.pid, signal.SIGKILL)
        yield from self._poll(wait_seconds)

    def _release(self, pid: int) -> events.Released:
        log.warning("Ending process %d: %s.", pid, self._state.processes[pid].why_lingering)
        self._log_stacks(pid)
        self._channel.release(pid)
        return events.Released(pid)

    def _poll(self, wait_seconds: float) -> Iterator[events.Event]:
        yield from self._command.poll(wait_seconds)
        yield from self._files.poll()
        if self._preemption is not None and self._preemption.value:
            yield events.TpuLost(self._preemption.value)
        yield self._peers.view

    def _publish_state(self) -> None:
        """Tell the command, the thread that lists the folder and the other hosts what they need of the state."""
        state = self._state
        self._channel.set_busy_peer(state.waits_for_a_busy_host(self.seconds))
        if state.had_watchdog or state.is_evaluator:
            self._files.follows_remote = False
        self._files.follows_trainer = state.is_evaluator
        self._peers.update_status(**attempt_records.running_status(state, self._settings, self.seconds))
        self._request_saves()
        if self._may_write_status():
            self._peers.start_writing()

    def _request_saves(self) -> None:
        if self._settings.asks_for_saves:
            self._channel.send_orders(self._save_requests.revise_orders(self.seconds))
            self._peers.update_status(ballot=self._save_requests.ballot(self.seconds)._asdict())

    def _may_write_status(self) -> bool:
        """A script may insist on making the model folder itself, or on finding it empty."""
        if self._folder.listing or self._folder.statuses or self._state.steps.last is not None:
            return True
        if self.seconds <= _EMPTY_FOLDER_SECONDS:
            return False
        return storage.is_remote(self._folder.path) or os.path.isdir(self._folder.path)

    def _end(self, ending: Ending) -> Ending:
        """End the command's processes, and publish the ending."""
        began = time.monotonic()  # The attempt's own clock would take each long wait in here for a suspension.
        if ending.overdue is not None:
            log.error("Ending the command: %s.", ending.overdue.text)
            for pid in self._state.stacks:
                self._log_stacks(pid)
        if self._settings.asks_for_saves:
            orders = self._save_requests.revise_orders(self.seconds)
            self._channel.send_orders(orders._replace(hold_term=False))
        if ending.outcome == Outcome.INTERRUPTED:
            ending = self._shutdown.wait_after_signal(ending)
        # The other hosts need not wait until this host's processes are gone.
        self._peers.update_status(**attempt_records.ending_status(self._state, ending, self.seconds))
        self._shutdown.end_processes(ending)
        self._close_accounts(ending, shutdown_began=began)
        return ending

    def _close_accounts(self, ending: Ending, shutdown_began: float) -> None:
        """Add the time of the shutdown, and publish where the attempt's time went."""
        vitals = self._state.vitals
        ended_in_stall = attempt_records.ended_in_stall(self._state, ending, self.seconds)
        self.seconds += time.monotonic() - shutdown_began
        if ended_in_stall:
            vitals.end_in_stall(self.seconds)
        fields = vitals.fields(self.seconds)
        self._peers.update_status(
            state=status.ENDED, split=fields["split"], spans=fields["spans"], course=fields["course"]
        )

    def _log_stacks(self, pid: int) -> None:
        text = stacks.format_stacks(self._state.stacks.get(pid, {})).rstrip()
        log.error("Stacks of process %d:\n%s", pid, text or "(it gave none)")

"""The supervisor's own reading and writing in the model folder."""

from __future__ import annotations

import time
from typing import Callable, NoReturn, TypeVar

from ..base import arguments, failures
from ..base.deadline import Deadline
from ..base.output import WarnOnce, log
from ..errors import EXIT_STALLED, RobustTPUError
from ..model_dir import attempts, repair, reports, set_aside, writers
from ..model_dir.attempts import Attempt, Outcome
from ..model_dir.folder import ModelFolder
from ..model_dir.journal import Journal
from ..report import StallReport
from . import rollback
from .outcomes import Ending, GaveUp
from .peers import Peers
from .poller import call_with_storage_deadline
from .settings import RunSettings
from .signals import Signals

T = TypeVar("T")
_RETRY_SECONDS = 5.0


class JobFolder:
    """The model folder, with its journal. After `open`, a storage error is only logged, and never stops the job."""

    def __init__(self, settings: RunSettings, signals: Signals) -> None:
        self._settings = settings
        self._signals = signals
        self._warn_once = WarnOnce()
        self.files = ModelFolder(settings.model_dir)
        log_file = attempts.log_file(settings.host.number, settings.host.total)
        self.journal = Journal(self.files, settings.job, log_file)
        self.damage: list[str] = []  # What the last repair had to leave in place.

    def open(self) -> None:
        self._await_first_listing()
        self._call_or_warn("read the journal", self.journal.open)

    def _await_first_listing(self) -> None:
        """Wait out an outage of the storage. Any other error is most likely a wrong path or missing rights."""
        patience = Deadline(self._settings.patience, time.monotonic)
        while True:
            try:
                call_with_storage_deadline(self.files.refresh)
                return
            except Exception as error:
                if not failures.is_transient(error):
                    self._refuse_model_dir(error)
                outage = f"--model-dir does not answer ({failures.why_it_failed(error)})"
            if patience.expired:
                raise GaveUp(Ending(Outcome.STALLED, outage, EXIT_STALLED))
            self._warn_once(f"{outage}. Waiting for it.", key="outage")
            time.sleep(min(_RETRY_SECONDS, patience.timeout))

    def _refuse_model_dir(self, error: Exception) -> NoReturn:
        if isinstance(error, RobustTPUError):
            raise error
        rule = f"cannot be read ({type(error).__name__}: {error})"
        arguments.refuse("--model-dir", self._settings.model_dir, rule, "Name the command's checkpoint folder.")

    def refresh(self) -> None:
        self._call_or_warn("read the model folder", self.files.refresh)

    def log(self, attempt: Attempt) -> None:
        self.journal.own.append(attempt)
        self._append_to_log(attempt)

    def log_lost(self, attempt: Attempt) -> None:
        """Log the attempt of an earlier supervisor, unless that supervisor has logged it."""
        if self.journal.add_earlier(attempt):
            self._append_to_log(attempt)

    def _append_to_log(self, attempt: Attempt) -> None:
        self._call_or_warn("write the log of attempts", lambda: attempts.append(self.files.path, attempt))

    def report_names(self) -> set[str]:
        return reports.names(self.files.listing)

    def save_report(self, report: StallReport) -> None:
        self._call_or_warn("save the stall report", lambda: reports.save(report, self.files.path))

    def repair(self, peers: Peers) -> bool:
        """Make the job skip any truncated checkpoint. Returns whether something was changed."""
        is_awaited = True

        def may_proceed() -> bool:
            """A check that timed out may come back from the storage later, when the next attempt is saving."""
            return peers.may_repair() and is_awaited

        repairs = self._call_or_warn(
            "check the checkpoints", lambda: repair.repair(self.files, peers.status, may_proceed)
        )
        is_awaited = False
        if repairs is None:
            return False
        self.damage = repairs.left
        for damage in repairs.left:
            self._warn_once(damage)
        if repairs.made:
            self.refresh()
        return repairs.made

    def go_back(self, plan: rollback.GoBack, peers: Peers) -> rollback.Rollback | None:
        """Set the plan's checkpoints aside. Returns None if they must stay where they are."""
        kept_name = plan.cuts[0].kept.name
        names = []
        for cut in plan.cuts:
            names += [saved.name for saved in cut.moved]
        if not names:
            log.warning("Going back to %s, which is from before the NaN.", kept_name)
            return rollback.Rollback(plan.why, beyond=plan.beyond)
        writer = self._call_or_warn(
            "check the checkpoints", lambda: writers.find_writer(self.files, tuple(names), peers.status)
        )
        if writer is not None:
            log.warning("%s stays in place, as %s.", names[0], writer)
            return None
        place = self._move_or_warn(
            "set checkpoints aside", peers, lambda: set_aside.cut_off(self.files, plan.cuts, plan.why)
        )
        if place is None:
            return None
        log.warning("Moved %s to %s, to resume from %s.", ", ".join(names), place, kept_name)
        return rollback.Rollback(plan.why, place, names, plan.beyond)

    def put_back(self, plan: rollback.PutBack, peers: Peers) -> rollback.Rollback:
        """Undo the plan's rollbacks."""

        def move_all() -> None:
            for earlier in plan.rollbacks:
                set_aside.put_back(self.files.path, earlier.folder, earlier.why)
                log.warning("Put %s back, since going without did not help.", ", ".join(earlier.names))

        self._move_or_warn("put checkpoints back", peers, move_all)
        return rollback.Rollback(is_undone=True, is_final=plan.is_final)

    def _call_or_warn(self, what: str, function: Callable[[], T]) -> T | None:
        """Returns None after an error or a timeout. A signal interrupts the call."""
        try:
            with self._signals.interrupting():
                return call_with_storage_deadline(function)
        except Exception as error:
            log.warning("Could not %s: %s", what, failures.why_it_failed(error))
            return None

    def _move_or_warn(self, what: str, peers: Peers, move: Callable[[], T]) -> T | None:
        """Like `_call_or_warn`, but a signal does not interrupt: that could leave half of a checkpoint behind."""

        def move_if_allowed() -> T | None:
            if not peers.may_repair():
                return None
            return move()

        try:
            return call_with_storage_deadline(move_if_allowed)
        except Exception as error:
            log.warning("Could not %s: %s", what, failures.why_it_failed(error))
            return None
        finally:
            self.refresh()

"""`--before-restart`: the user's command, and what it leaves running until the run ends, such as a tunnel."""

from __future__ import annotations

from ..base.deadline import Deadline
from ..base.output import log
from ..base.process_tree import ProcessTree
from ..model_dir.attempts import Attempt
from ..units import format_seconds
from .settings import RunSettings
from .signals import Signals


class BeforeRestart:
    def __init__(self, settings: RunSettings, signals: Signals) -> None:
        self._settings, self._signals = settings, signals
        self._trees: list[ProcessTree] = []

    def run(self, attempt: Attempt) -> None:
        """If the command fails, the next attempt shows whether that matters."""
        if not self._settings.before_restart:
            return
        self._close_ended()
        env = {"ROBUST_TPU_ATTEMPT": str(attempt.number), "ROBUST_TPU_OUTCOME": str(attempt.outcome)}
        tree = ProcessTree(self._settings.before_restart, env)
        self._trees.append(tree)
        deadline = Deadline(self._settings.recovery_timeout)
        with self._signals.forwarded_to(tree):
            while tree.wait(0.1) is None and not deadline.expired:
                pass
        code = tree.wait(0)
        if code is None:
            log.warning("Ending --before-restart, which has run for %s.", format_seconds(deadline.idle))
            tree.end(self._settings.exit_timeout)
        elif code:
            log.warning("--before-restart failed with exit code %d. Restarting anyway.", code)

    def close(self) -> None:
        for tree in self._trees:
            tree.end(self._settings.exit_timeout)
            tree.close()

    def _close_ended(self) -> None:
        for tree in [tree for tree in self._trees if not tree.members()]:
            self._trees.remove(tree)
            tree.close()

"""The one way in which a trainer is asked for a checkpoint. Adapters offer each step here, and save if told to."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

from ..base import heartbeat
from ..base.output import WarnOnce
from . import saves
from .save_plan import Orders, Pacer

# Who offers steps. Once one has, those before it only repeat its answers, as they may number their steps differently.
MANAGER, TRAINER, SCRIPT = range(3)
_POLL_SECONDS = 0.05
_warn_once = WarnOnce()


class Follower:
    """Follows the supervisor's orders. A thread reads them, so that a process votes even while its step is blocked."""

    def __init__(self, orders_file: str) -> None:
        self.limit: str | None = None  # Why it cannot save at every step, if so.
        self.is_holding_term = False
        self._file = Path(orders_file)
        self._pacer = Pacer()
        self._source = MANAGER
        self._processes = 1
        self._is_last_save_complete = False
        self._news = threading.Condition()
        self._poll()
        _thread.start_new_thread(self._keep_polling, ())  # Not one that the script could join.

    @property
    def orders(self) -> Orders:
        return self._pacer.orders

    def offer(self, step: int, source: int, saves_anyway: bool) -> bool:
        with self._news:
            if source < self._source and step != self._pacer.step:
                return False
            if self._pacer.step is None:
                self._processes = _process_count()
            self._source = max(source, self._source)
            while self._pacer.must_wait(step):
                self._news.wait(_POLL_SECONDS)
            return self._pacer.offer(step, time.monotonic(), saves_anyway)

    def hold_term(self) -> bool:
        """Whether a TERM must wait for a save. The supervisor then sends another."""
        orders = self._read()
        self.is_holding_term = orders is not None and orders.hold_term and self._pacer.step is not None
        return self.is_holding_term

    def _read(self) -> Orders | None:
        with contextlib.suppress(OSError):
            return Orders.decode(self._file.read_bytes())
        return None

    def _keep_polling(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.Signals)  # They are for the script's own threads.
        while True:
            self._stand_by()
            self._poll()

    def _stand_by(self) -> None:
        time.sleep(_POLL_SECONDS)

    def _poll(self) -> None:
        orders = self._read()
        with self._news:
            self._pacer.follow(orders or self._pacer.orders)
            self._news.notify_all()
            state = self._pacer.state
        if state.last_save is not None and not self._is_last_save_complete:
            self._is_last_save_complete = saves.are_complete()
        last_save = state.last_save if self._is_last_save_complete else None
        heartbeat.report_saving(
            state._replace(
                last_save=last_save, processes=self._processes, limit=self.limit, holds_term=self.is_holding_term
            )
        )


follower: Follower | None = None  # Set if the supervisor asks for saves.


def offer(step: int, source: int, saves_anyway: bool = False, keeps_all: bool = False) -> bool:
    """Whether the supervisor wants a checkpoint at this step. `saves_anyway` says that the script makes one itself."""
    is_due = follower is not None and follower.offer(step, source, saves_anyway)
    if is_due and keeps_all:
        _warn_once("the CheckpointManager keeps every checkpoint, and so the extra ones too. Set max_to_keep.")
    return is_due


def note_limit(reason: str) -> None:
    """Have the supervisor say why this trainer cannot save at every step."""
    if follower is not None:
        follower.limit = reason


def _process_count() -> int:
    """How many processes train together, as far as their framework knows. Asking starts no backend."""
    counts = [1]
    with contextlib.suppress(KeyError, AttributeError):
        counts.append(sys.modules["jax._src.distributed"].global_state.num_processes or 1)
    with contextlib.suppress(KeyError, AttributeError, RuntimeError, ValueError):  # It has no process group.
        counts.append(sys.modules["torch.distributed"].get_world_size())
    with contextlib.suppress(KeyError, AttributeError):
        context = sys.modules["tensorflow.python.eager.context"].context_safe()
        counts.append(sum(len(job.tasks) for job in context._collective_ops_server_def.cluster.job))
    return max(counts)


def _forget() -> None:
    """A forked child has no thread to read the orders."""
    global follower
    follower = None


os.register_at_fork(after_in_child=_forget)

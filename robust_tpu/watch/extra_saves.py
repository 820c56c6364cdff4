"""How the supervisor asks a trainer for extra checkpoints, for `--save-every` and `--save-on-notice`.

The supervisor writes its orders to a file. Adapters *offer* each step at which the trainer could save, and save if the
answer is True. `save_plan.Pacer` works out the answers. This module connects it to the file and to the heartbeat.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

from ..base import heartbeat, threads
from ..base.output import WarnOnce
from . import saves
from .save_plan import Orders, Pacer

# The sources of offers, from the lowest priority to the highest. They may number their steps differently, so once one
# has made an offer, those of lower priority only get its answers repeated.
MANAGER = 0  # A CheckpointManager of Orbax or TensorFlow.
TRAINER = 1  # Keras's `fit`, or an Estimator.
SCRIPT = 2  # `robust_tpu.should_save`.

_POLL_SECONDS = 0.05
_warn_once = WarnOnce()


class Follower:
    """Follows the supervisor's orders. A thread reads them, so that a process votes even while its step is blocked."""

    def __init__(self, orders_file: str) -> None:
        self.limit: str | None = None  # Why the trainer cannot save at every step, if it cannot.
        self._orders_file = Path(orders_file)
        self._pacer = Pacer()
        self._orders_read = threading.Condition()  # Its lock guards the pacer.
        self._best_source = MANAGER
        self._process_count = 1
        self._is_holding_term = False
        self._is_last_save_complete = False
        self._poll()
        threads.start_unlisted(self._keep_polling)

    @property
    def orders(self) -> Orders:
        return self._pacer.orders

    def offer(self, step: int, source: int, saves_anyway: bool) -> bool:
        """Whether an extra save is due at this step. Blocks while the hosts have yet to agree on that."""
        with self._orders_read:
            if source < self._best_source and step != self._pacer.step:
                return False
            if self._pacer.step is None:
                self._process_count = _count_processes()
            self._best_source = max(source, self._best_source)
            while self._pacer.must_wait(step):
                self._orders_read.wait(_POLL_SECONDS)
            return self._pacer.offer(step, time.monotonic(), saves_anyway)

    def try_to_hold_term(self) -> bool:
        """Called at a SIGTERM. Returns whether the signal must wait for a save. The supervisor then sends another."""
        orders = self._read_orders()
        has_offered = self._pacer.step is not None
        self._is_holding_term = orders is not None and orders.hold_term and has_offered
        return self._is_holding_term

    def _read_orders(self) -> Orders | None:
        with contextlib.suppress(OSError):
            return Orders.decode(self._orders_file.read_bytes())
        return None

    def _keep_polling(self) -> None:
        threads.block_signals()
        while True:
            self._stand_by()
            self._poll()

    def _stand_by(self) -> None:
        """A function of this name keeps the idle thread out of stall reports."""
        time.sleep(_POLL_SECONDS)

    def _poll(self) -> None:
        """Pass the latest orders to the pacer, and the pacer's state to the supervisor."""
        orders = self._read_orders()
        with self._orders_read:
            self._pacer.follow(orders or self._pacer.orders)
            self._orders_read.notify_all()
            state = self._pacer.state

        # The supervisor may end the process once it hears of the last save, so that must have been written in full.
        if state.last_save is not None and not self._is_last_save_complete:
            self._is_last_save_complete = saves.are_complete()
        if not self._is_last_save_complete:
            state = state._replace(last_save=None)
        state = state._replace(processes=self._process_count, limit=self.limit, holds_term=self._is_holding_term)
        heartbeat.report_saving(state)


follower: Follower | None = None  # Set if the supervisor asks for saves.


def start_following(orders_file: str) -> Follower:
    """From now on, answer offers by the orders in this file."""
    global follower
    follower = Follower(orders_file)
    return follower


def offer(step: int, source: int, saves_anyway: bool = False, keeps_all: bool = False) -> bool:
    """Whether the supervisor wants a checkpoint at this step.

    `saves_anyway` says that the script makes one itself. `keeps_all` says that it never deletes a checkpoint.
    """
    if follower is None:
        return False
    is_due = follower.offer(step, source, saves_anyway)
    if is_due and keeps_all:
        _warn_once("the CheckpointManager keeps every checkpoint, and so the extra ones too. Set max_to_keep.")
    return is_due


def note_limit(reason: str) -> None:
    """Have the supervisor say why this trainer cannot save at every step."""
    if follower is not None:
        follower.limit = reason


def _count_processes() -> int:
    """How many processes train together, as far as their framework knows. Asking starts no backend."""
    counts = [1]
    with contextlib.suppress(KeyError, AttributeError):
        jax_state = sys.modules["jax._src.distributed"].global_state
        counts.append(jax_state.num_processes or 1)
    with contextlib.suppress(KeyError, AttributeError, RuntimeError, ValueError):  # PyTorch may have no process group.
        counts.append(sys.modules["torch.distributed"].get_world_size())
    with contextlib.suppress(KeyError, AttributeError):
        context = sys.modules["tensorflow.python.eager.context"].context_safe()
        cluster = context._collective_ops_server_def.cluster
        counts.append(sum(len(job.tasks) for job in cluster.job))
    return max(counts)


def _stop_following() -> None:
    """A forked child has no thread to read the orders."""
    global follower
    follower = None


os.register_at_fork(after_in_child=_stop_following)

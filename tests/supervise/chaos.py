"""Inflicts faults on chaos_job.py and its gRPC worker. The chaos test and the recovery benchmark share this."""

import contextlib
import os
import random
import shlex
import signal
import sys
import time
from collections import namedtuple
from pathlib import Path

from robust_tpu.model_dir.checkpoints import latest_checkpoint
from tests.support import processes

FAULTS = ("killed worker", "frozen worker", "kill -9", "SIGSTOP", "held GIL", "truncated checkpoint")
Step = namedtuple("Step", "number pid time")


class Chaos:
    """A job in `folder`, on `worker`, that will meet the faults of `plan`: a fault for each of some steps."""

    def __init__(self, folder, worker, steps, plan):
        self.folder = folder
        self.model_dir = folder / "model"
        self.command = [sys.executable, Path(__file__).with_name("chaos_job.py"), folder, worker.target, steps]
        # What brings the TPU back between attempts: it asks `serve` to, and waits.
        ask = 'touch "$0"; while test -e "$0"; do sleep 0.02; done'
        self.revive = f"sh -c '{ask}' {shlex.quote(str(folder / 'revive'))}"
        self.struck_at = {}  # By fault.
        self._worker = worker
        self._plan = plan
        self._worker_is_down = False
        _write_corpus(folder)
        for step, fault in plan.items():
            (folder / f"fault-{step}").write_text(fault)

    @contextlib.contextmanager
    def under(self, *loop):
        """Start the job, with the words of a restart loop before it."""
        with open(self.folder / "output", "w") as output:
            with processes.started(*loop, *self.command, stdout=output, stderr=output) as run:
                yield run

    def steps(self):
        log = self.folder / "steps"
        if not log.exists():
            return []
        *lines, _unfinished = log.read_text().split("\n")
        return [Step(int(number), int(pid), float(at)) for number, pid, at in map(str.split, lines)]

    def output(self):
        return (self.folder / "output").read_text()

    def serve(self):
        """Do what the job or its loop is waiting for. Call this often."""
        if (self.folder / "waiting").exists():
            step = self.steps()[-1]
            self.struck_at[self._plan[step.number]] = time.time()
            self._inflict(self._plan[step.number], step.pid)
            (self.folder / "waiting").unlink()
        if (self.folder / "revive").exists():
            self._revive_worker()
            (self.folder / "revive").unlink()

    def _inflict(self, fault, pid):
        if fault == "restarted worker":
            self._worker.start()
        elif fault == "killed worker":
            self._worker.kill()
            self._worker_is_down = True
        elif fault == "frozen worker":
            self._worker.freeze()
            self._worker_is_down = True
        elif fault == "truncated checkpoint":
            os.truncate(f"{latest_checkpoint(self.model_dir).path}.data-00000-of-00001", 100)
        elif fault == "SIGSTOP":
            processes.freeze(pid)
        if fault in ("kill -9", "truncated checkpoint"):
            os.kill(pid, signal.SIGKILL)

    def _revive_worker(self):
        if self._worker_is_down:
            self._worker.start()
            self._worker_is_down = False


def _write_corpus(folder):
    """Enough for about 70 steps an epoch."""
    words = [f"w{number}" for number in range(30)]
    chance = random.Random(0)
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(["<S>", "</S>", "<UNK>", *words, ""]))
    for shard in range(3):
        lines = (" ".join(chance.choices(words, k=chance.randint(3, 12))) for _ in range(55))
        (folder / f"shard-{shard}").write_text("\n".join(lines) + "\n")

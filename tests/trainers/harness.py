"""Runs one program in a folder of its own, injects faults, and reads what it left."""

import contextlib
import json
import os
import re
import shlex
import shutil
import time

import psutil

from tests.support import processes

STEP_TIMEOUT, STARTUP_TIMEOUT, GRACE = 10, 180, 5
RUN_SECONDS = 420  # For any one wait: enough to sit out the long deadline and then train again.
LEARNING_RATE = "0.001"
ENV = {
    "DECOUPLE_GCLOUD": "TRUE",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "KERAS_BACKEND": "jax",
    "OMP_NUM_THREADS": "1",  # On a busy machine, PyTorch's threads slow each other tenfold.
    "PYTHONUNBUFFERED": "1",
}


def read_lines(path):
    """The complete lines of a JSON Lines file that may not exist yet."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


class Job:
    """One program, with its own copy of the data."""

    def __init__(self, program, data, folder):
        self.program = program
        self.folder = folder
        self.data = shutil.copytree(data, folder / "data")
        self.model_dir = folder / "model"
        self.output = folder / "output.txt"
        self.learning_rate = LEARNING_RATE
        self.process = None

    def command(self):
        arguments = self.program.arguments(self.data, self.model_dir, self.learning_rate)
        return [str(word) for word in [self.program.python, *arguments]]

    @contextlib.contextmanager
    def started(self, *launcher):
        options = {"env": {**os.environ, **ENV}, "cwd": self.folder}
        with open(self.output, "w") as output:
            with processes.started(*launcher, *self.command(), stdout=output, stderr=output, **options) as self.process:
                try:
                    yield
                finally:
                    print(f"The end of {self.output}:\n{self.printed()[-3000:]}")

    def supervised(self, *flags):
        """Start it under `robust-tpu run`, with the program's own Python."""
        run = [self.program.python, "-m", "robust_tpu", "run", "--model-dir", self.model_dir, "--backoff", 0]
        deadlines = ["--step-timeout", STEP_TIMEOUT, "--startup-timeout", STARTUP_TIMEOUT, "--grace", GRACE]
        return self.started(*run, *deadlines, "--on-event", "sh -c 'cat >> events.jsonl'", *flags, "--")

    def wait(self):
        """The exit code."""
        return self.process.wait(RUN_SECONDS)

    def wait_until(self, condition, what, timeout=RUN_SECONDS):
        deadline = time.monotonic() + timeout
        while True:
            has_ended = self.process.poll() is not None
            if condition():
                return
            assert not has_ended, f"the run ended without {what}"
            assert time.monotonic() < deadline, f"{timeout} s passed without {what}"
            time.sleep(0.02)

    def wait_for_output(self, pattern):
        self.wait_until(lambda: re.search(pattern, self.printed()), f"printing {pattern!r}")

    def signal_midway(self, number):
        """Send the trainer a signal when its own output says that it is in mid-run, and return the time."""
        self.wait_for_output(self.program.midway)
        command = self.command()
        descendants = psutil.Process(self.process.pid).children(recursive=True)
        trainer = next(process for process in descendants if process.cmdline() == command)
        trainer.send_signal(number)
        return time.time()

    def printed(self):
        return self.output.read_text(errors="replace")

    def attempts(self):
        return read_lines(self.model_dir / "robust_tpu_attempts.jsonl")

    def outcomes(self):
        return [attempt["outcome"] for attempt in self.attempts()]

    def events(self):
        return [event["event"] for event in read_lines(self.folder / "events.jsonl")]

    def stall_reports(self):
        return [json.loads(path.read_text()) for path in self.model_dir.glob("stall-*.json")]

    def status(self):
        return json.loads(processes.cli("status", self.model_dir, "--json").stdout)

    def losses(self):
        """What the program itself logged, in the order of writing."""
        return sorted(self.program.losses(self.model_dir, self.printed()), key=lambda loss: loss.time)


class BlockedShard:
    """A FIFO in place of a shard, so that whoever reads it waits forever."""

    def __init__(self, job):
        (self.path,) = job.data.glob(f"shard-{job.program.blocked_shard:03}.*")
        self.original = job.folder / "original-shard"
        shutil.copy(self.path, self.original)
        os.mkfifo(job.folder / "fifo")
        os.replace(job.folder / "fifo", self.path)  # A running trainer never finds the name missing.
        self._writer = None

    def restore_command(self):
        return f"mv {shlex.quote(str(self.original))} {shlex.quote(str(self.path))}"

    def hold_reader(self):
        """Whether a reader has come. If so, it stays blocked until `close`, and later readers get the real shard."""
        with contextlib.suppress(OSError):
            self._writer = os.open(self.path, os.O_WRONLY | os.O_NONBLOCK)
        if self._writer is not None:
            self.original.replace(self.path)
        return self._writer is not None

    def close(self):
        if self._writer is not None:
            os.close(self._writer)

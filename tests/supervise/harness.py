"""Runs `robust-tpu run` as a user would, on small scripts."""

import json
import sys
import textwrap
from pathlib import Path

from robust_tpu.model_dir.attempts import LOG_FILE
from tests.support import processes

# What every script can use: `model`, `attempt` (from 1), `save(step)`, `mark(name)`, `hang()` and `await_signal()`.
# `await_signal()` takes short naps, since a signal that comes just before a long sleep is handled only after it.
_PRELUDE = """\
import os, signal, subprocess, sys, time, robust_tpu
from pathlib import Path
here = Path(__file__).parent
model = here / "model"
model.mkdir(exist_ok=True)
with open(here / "starts", "a") as starts:
    starts.write("x")
attempt = (here / "starts").stat().st_size
def save(step):
    (model / f"step-{step}").touch()
def mark(name, pid=None):
    staged = here / f"mark-{time.monotonic_ns()}"  # A signal's handler may interrupt another call.
    staged.write_text(str(pid or os.getpid()))
    staged.rename(here / name)
def hang():
    time.sleep(3600)
def await_signal():
    while True:
        time.sleep(0.1)
"""


def read_log(model_dir):
    return [json.loads(line) for line in Path(model_dir, LOG_FILE).read_text().splitlines()]


def run_command(model_dir, *flags):
    """The words up to the supervised command."""
    return [sys.executable, "-m", "robust_tpu", "run", "--model-dir", model_dir, "--backoff", 0, *flags, "--"]


class Job:
    """A folder with a script and its model folder."""

    def __init__(self, folder):
        self.folder = folder
        self.model_dir = folder / "model"

    def python(self, code):
        """The command that runs `code` as a script."""
        script = self.folder / "train.py"
        script.write_text(_PRELUDE + textwrap.dedent(code))
        return [sys.executable, script]

    def run(self, command, *flags, **options):
        return processes.run(*run_command(self.model_dir, *flags), *command, **options)

    def started(self, command, *flags, **options):
        return processes.started(*run_command(self.model_dir, *flags), *command, **options)

    def wait_for(self, name):
        """The process id that the script gave to `mark(name)`."""
        processes.wait_until((self.folder / name).exists)
        return int((self.folder / name).read_text())

    def logged(self, field):
        return [attempt[field] for attempt in read_log(self.model_dir)]

"""Runs one supervisor for each host of a pod, as a launcher would."""

import contextlib
import json
import sys
import textwrap

from tests.supervise.harness import run_command
from tests.support import processes

# Each script has `host`, `count`, `attempt` (from 1), `save(step)`, and `meet(name)`, a barrier across the hosts.
_PRELUDE = """\
import os, signal, sys, time, robust_tpu
from pathlib import Path
here, host, count = Path(__file__).parent, int(sys.argv[1]), int(sys.argv[2])
with open(here / f"starts-{host}", "a") as starts:
    starts.write("x")
attempt = (here / f"starts-{host}").stat().st_size
def save(step):
    (here / "model" / f"step-{step}").touch()
def meet(name):
    (here / f"met-{attempt}-{name}-{host}").touch()
    while not all((here / f"met-{attempt}-{name}-{other}").exists() for other in range(count)):
        time.sleep(0.01)
def batches():
    yield time.sleep(3600)
def train(at_step_24=lambda: None, steps=40):
    for step in range(1, steps + 1):
        meet(step)
        robust_tpu.beat(step)
        time.sleep(0.02)
        if step == 24 and attempt == 1:
            at_step_24()
"""


class Pod(contextlib.ExitStack):
    def __init__(self, folder, count=3):
        super().__init__()
        self.folder = folder
        self.model_dir = folder / "model"
        self.count = count
        self.command = []
        self.flags = []
        self.env = None
        self.supervisors = {}

    def script(self, code, *flags):
        (self.folder / "train.py").write_text(_PRELUDE + textwrap.dedent(code))
        self.command = [sys.executable, self.folder / "train.py"]
        self.flags = flags

    def start(self, *hosts):
        for host in hosts or range(self.count):
            self.supervisors[host] = self.launch(host)

    def launch(self, host, *arguments, count=None):
        """A supervisor that `wait` does not wait for."""
        words = run_command(self.model_dir, "--host", f"{host}/{count or self.count}", "--grace", 2, *self.flags)
        output = self.enter_context(open(self.folder / f"output-{host}", "a"))  # noqa: SIM115
        command = *words, *self.command, host, self.count, *arguments
        return self.enter_context(processes.started(*command, stdout=output, stderr=output, env=self.env))

    def starts(self):
        """By host, how often its script has started."""
        return [self._start_count(host) for host in range(self.count)]

    def _start_count(self, host):
        file = self.folder / f"starts-{host}"
        if not file.exists():
            return 0
        return file.stat().st_size

    def wait(self, timeout=120):
        """The exit codes."""
        try:
            processes.wait_until(lambda: all(one.poll() is not None for one in self.supervisors.values()), timeout)
        except AssertionError:
            raise AssertionError(f"still running:\n{self.outputs()}") from None
        return [self.supervisors[host].returncode for host in sorted(self.supervisors)]

    def output(self, host):
        return (self.folder / f"output-{host}").read_text()

    def outputs(self):
        return "".join(f"--- host {host}\n{self.output(host)[-4000:]}" for host in self.supervisors)

    def logged(self, host, field):
        log = self.model_dir / f"robust_tpu_attempts.host-{host}.jsonl"
        if not log.exists():
            return []
        return [json.loads(line)[field] for line in log.read_text().splitlines()]

    def status(self):
        result = processes.cli("status", self.model_dir, "--json")
        return result.returncode, json.loads(result.stdout or "{}")

"""A job on three nodes of a real Slurm. `make test-slurm` runs these, and `make test` does not."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.supervise.harness import run_command
from tests.support import processes

from .cluster import NODES, Cluster

pytestmark = pytest.mark.timeout(600)
TRAINER = Path(__file__).with_name("trainer.py")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        cluster.start()
        yield cluster


class Job:
    """It may make no restart, so that nothing that Slurm does can pass for a failure."""

    def __init__(self, cluster, home):
        self._cluster, self._home, self.id = cluster, home, None

    def submit(self, *flags):
        words = [*run_command(self._home / "model", "--max-restarts", 0), sys.executable, TRAINER, self._home]
        script = "srun --kill-on-bad-exit=0 " + " ".join(shlex.quote(str(word)) for word in words)
        flags = ("--nodes", NODES, "--ntasks-per-node", 1, "--output", self._home / "output", *flags)
        self.id = self._cluster.call("sbatch", "--parsable", "--open-mode", "append", *flags, "--wrap", script)

    def wait_for_events(self, *names, timeout=60):
        self._wait(lambda: all([name for name, _ in self.events(n)] == list(names) for n in range(NODES)), timeout)

    def wait_for_state(self, state, timeout=60):
        self._wait(lambda: self._cluster.state(self.id) == state, timeout)

    def events(self, host):
        file = self._home / f"events-{host}"
        return [tuple(line.split()) for line in file.read_text().splitlines()] if file.exists() else []

    def finish(self):
        """Returns the outcomes of the attempts. Each host must have resumed from its last save."""
        (self._home / "enough").touch()
        self.wait_for_state("COMPLETED")
        for events in map(self.events, range(NODES)):
            resumed = [(before, event) for before, event in zip(events, events[1:]) if event[0] == "started"]
            assert [before for before, _ in resumed] == [("saved", step) for _, (_, step) in resumed]
        status = json.loads(processes.cli("status", self._home / "model", "--json").stdout)
        assert status["state"] == "finished"
        return [attempt["outcome"] for attempt in status["attempts"]]

    def _wait(self, condition, timeout):
        try:
            processes.wait_until(condition, timeout)
        except AssertionError:
            raise AssertionError((self._home / "output").read_text()) from None


@pytest.fixture
def job(cluster, tmp_path):
    return Job(cluster, tmp_path)


def test_every_host_saves_at_the_warning_and_at_the_time_limit(job):
    job.submit("--time", 2, "--signal", "USR1@60")
    job.wait_for_events("started", "saved", timeout=120)
    job.wait_for_state("TIMEOUT", timeout=180)
    job.submit()
    job.wait_for_events("started", "saved", "saved", "started")
    assert job.finish() == ["interrupted", "finished"]


def test_a_warning_signal_ends_nothing(cluster, job):
    job.submit()
    job.wait_for_events("started")
    cluster.call("scancel", "--signal", "USR1", job.id)
    job.wait_for_events("started", "saved")
    assert job.finish() == ["finished"]


def test_every_host_saves_when_the_job_is_cancelled(cluster, job):
    job.submit()
    job.wait_for_events("started")
    cluster.call("scancel", job.id)
    job.wait_for_state("CANCELLED")
    job.submit()
    job.wait_for_events("started", "saved", "started")
    assert job.finish() == ["interrupted", "finished"]


def test_a_requeued_job_resumes_from_its_save(cluster, job):
    job.submit("--requeue")
    job.wait_for_events("started")
    cluster.call("scontrol", "requeue", job.id)
    job.wait_for_state("PENDING")
    cluster.call("scontrol", "update", f"JobId={job.id}", "StartTime=now")
    job.wait_for_events("started", "saved", "started", timeout=240)
    assert job.finish() == ["interrupted", "finished"]

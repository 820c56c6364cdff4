"""Supervisors that follow each other in one folder, or work in it side by side."""

import io
import json
import os
import signal
import threading
import zipfile

import pytest

from robust_tpu.model_dir import repair
from robust_tpu.model_dir.status import HostStatus
from tests.model_dir.folders import looked_at, write
from tests.support import processes
from tests.support.bucket import Bucket

from .harness import run_command

pytestmark = pytest.mark.stacks("estimator")


def archive():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        file.writestr("weights", "x" * 999)
    return content.getvalue()


def open_attempts(model_dir):
    statuses = [file.read_text() for file in model_dir.glob("robust_tpu_status/run-*.json")]
    return [json.loads(text)["open_attempt"] for text in statuses if text.rstrip().endswith("}")]


@pytest.fixture
def truncated(job):
    """A truncated checkpoint, after a complete one."""
    write(job.model_dir, "epoch_1.keras", content=archive())
    write(job.model_dir, "epoch_2.keras", content=archive()[:500])
    return job.model_dir / "epoch_2.keras"


def test_a_supervisor_goes_on_with_the_budget_of_one_that_was_lost(job):
    script = """
        robust_tpu.beat(5)
        attempt == 3 and (mark('up'), hang())
        sys.exit(1)
    """
    command = job.python(script)
    with job.started(command) as first:
        job.wait_for("up")
        processes.wait_until(lambda: any(one and one["number"] == 3 for one in open_attempts(job.model_dir)))
        os.killpg(first.pid, signal.SIGKILL)
    result = job.run(command)
    assert job.logged("number") == [1, 2, 1]
    assert "Giving up: 3 attempts in a row" in result.stderr
    assert "interrupted: its supervisor was lost" in result.stderr.partition("Summary")[2]
    job.run(command)
    assert job.logged("number")[3:] == [1, 2, 3]


def test_nothing_is_repaired_while_another_job_runs_in_the_folder(job):
    with job.started(job.python("robust_tpu.beat(1); hang()")):
        processes.wait_until(lambda: open_attempts(job.model_dir))
        write(job.model_dir, "epoch_1.keras", content=archive())
        write(job.model_dir, "epoch_2.keras", content=archive()[:500])
        assert "another job is running in the folder" in job.run(["true"]).stderr
    assert (job.model_dir / "epoch_2.keras").exists()


def test_nothing_is_repaired_that_a_process_has_open_for_writing(job, truncated):
    with open(truncated, "ab"):
        repairs = repair.repair(looked_at(job.model_dir), HostStatus())
    assert (repairs.made, f"process {os.getpid()} is writing it" in repairs.left[0]) == (False, True)


def test_nothing_is_repaired_that_is_still_growing(job, truncated):
    folder = looked_at(job.model_dir)
    truncated.write_bytes(archive()[:600])
    repairs = repair.repair(folder, HostStatus())
    assert (repairs.made, "it is still changing" in repairs.left[0]) == (False, True)


def test_what_nothing_writes_is_repaired(job, truncated):
    assert job.run(["test", "!", "-e", truncated]).returncode == 0


def test_giving_up_over_a_truncated_checkpoint_names_it_last(job, truncated):
    (job.model_dir / "epoch_1.keras").unlink()
    result = job.run(job.python("import zipfile; zipfile.ZipFile(model / 'epoch_2.keras')"))
    assert result.returncode == 65
    assert "epoch_2.keras is truncated" in result.stderr.splitlines()[-1]


def test_a_bucket_that_is_away_at_the_start_is_waited_for(job, monkeypatch):
    quick = "from robust_tpu.supervise import poller; poller._STORAGE_SECONDS = 5; import robust_tpu.__main__"
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        is_back = threading.Event()
        bucket.before = lambda request: None if is_back.is_set() else 503
        words = run_command(bucket.url("m"))
        with processes.started(words[0], "-c", quick, *words[3:], "true") as run:
            assert "Waiting for it" in next(line for line in run.stderr if "--model-dir" in line)
            is_back.set()
            run.stderr.read()
            assert run.wait(60) == 0

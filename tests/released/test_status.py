"""Statuses, logs of attempts and events: a release's are still read, and ours keep every field."""

import json
import shutil
import time

import pytest

from tests.support import processes

from . import jobs
from .releases import SECOND, json_lines, lost_fields, without_split

EXIT_CODES = {"single": 0, "unsupervised": 0, "pod": 1, "running-pod": 3}
# What differs between two runs of one job.
MEASURED = {
    *("run", "hostname", "serial", "time", "started_at", "updated_at", "timeline"),
    *("seconds", "waited_seconds", "kept_seconds", "lost_seconds", "split", "spans"),
    *("rate", "idle", "idle_seconds", "between_steps", "wait_share", "busy", "finished"),
}
# And what depends on the moment at which a pod's hosts are stopped.
MEASURED_ON_A_POD = {*MEASURED, "phase", "script_ended", "stall_code", "stall_place"}
KINDS_OF_TIME = set(SECOND.json("single/status.json")["time"])


def status(folder):
    result = processes.cli("status", folder / "model", "--json")
    return result.returncode, json.loads(result.stdout.replace(str(folder), "/data"))


def written(folder):
    """By file, the records that a job has left for others. A run's id in a name counts for nothing."""
    files = [*folder.glob("events.jsonl"), *folder.glob("model/*.jsonl"), *folder.glob("model/robust_tpu_status/*")]
    found = {}
    for file in files:
        records = json_lines(file.read_text().replace(str(folder), "/data"))
        name = file.name.replace(records[0]["run"], "ID") if records else file.name
        found[name] = records
    return found


def kinds_of_time(records):
    return {kind for one in records for kind, _ in [*one.get("split", {}).items(), *one.get("spans", [])]}


def running_pod(folder):
    """The sample, as if its hosts had just written."""
    folder = SECOND.copy("running-pod", folder)
    for file in folder.glob("model/*/host-*.json"):
        file.write_text(json.dumps({**json.loads(file.read_text()), "updated_at": time.time()}))
    return folder


def put_in_pod(folder, *samples):
    """Write as a released host would."""
    for sample in samples:
        shutil.copy(SECOND.folder / sample, folder / "next")
        (folder / "next").replace(folder / "model/robust_tpu_status" / sample.rpartition("/")[2])


@pytest.mark.parametrize("job", ["single", "unsupervised", "pod"])
def test_status_says_of_a_released_job_what_the_release_said(job):
    code, new = status(SECOND.folder / job)
    assert lost_fields(new, SECOND.json(f"{job}/status.json"), ()) == []
    assert code == EXIT_CODES[job]


def test_status_follows_a_released_pod_that_still_runs(tmp_path):
    code, new = status(running_pod(tmp_path / "job"))
    assert lost_fields(new, SECOND.json("running-pod/status.json"), {"updated_at"}) == []
    assert code == EXIT_CODES["running-pod"]


@pytest.mark.parametrize("job", ["single", "unsupervised", "pod"])
def test_the_same_job_writes_every_released_file_and_field(job, tmp_path):
    getattr(jobs, job)(tmp_path)
    new, old = written(tmp_path), written(SECOND.folder / job)
    new["status"], old["status"] = [status(tmp_path)[1]], [SECOND.json(f"{job}/status.json")]
    old["status"][0]["attempts"] = [without_split(attempt) for attempt in old["status"][0]["attempts"]]
    old = {name: [without_split(record) for record in records] for name, records in old.items()}
    assert lost_fields(new, old, MEASURED_ON_A_POD if job == "pod" else MEASURED) == []
    assert {"startup"} <= kinds_of_time(record for records in new.values() for record in records) <= KINDS_OF_TIME


def test_a_host_follows_a_released_leader(tmp_path):
    folder = running_pod(tmp_path / "job")
    for name in ("host-1.json", "alert-1"):
        (folder / "model/robust_tpu_status" / name).unlink()
    jobs.python(folder, jobs.POD)
    with jobs.pod_host(folder, 1) as host:
        processes.wait_until((folder / "ready-1").exists)
        put_in_pod(folder, "pod/model/robust_tpu_status/pod.json")
        host.communicate(timeout=60)
    (new,), (old,) = (written(one)["robust_tpu_attempts.host-1.jsonl"] for one in (folder, SECOND.folder / "pod"))
    keys = ("run", "outcome", "cause", "exit_code", "error_kind", "error_place", "culprit")
    assert lost_fields(new, {key: old[key] for key in keys}, ()) == []


def test_a_leader_hears_a_released_host(tmp_path):
    folder = running_pod(tmp_path / "job")
    for name in ("host-0.json", "alert-0"):
        (folder / "model/robust_tpu_status" / name).unlink()
    jobs.python(folder, jobs.POD)
    with jobs.pod_host(folder, 0) as host:
        processes.wait_until((folder / "ready-0").exists)
        put_in_pod(folder, "crashed-host/host-1.json", "crashed-host/alert-1")
        host.communicate(timeout=60)
    new, old = (written(one)["pod.json"] for one in (folder, SECOND.folder / "pod"))
    assert lost_fields(new, old, {"serial", "busy", "finished"}) == []

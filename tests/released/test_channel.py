"""A supervisor and its command may be different releases, in different environments."""

import json
import sys

import pytest

from tests.supervise.harness import Job, read_log

from . import jobs
from .releases import FIRST, RELEASES, SECOND, json_lines, lost_fields

MEASURED = {"pid", "pipe", "seconds_left", "idle", "activity"}
# Run with -I, so that it is not guarded and sends nothing of its own.
REPLAY = """
import json, os, sys
with open(os.path.join(os.environ["PYTHONPATH"].split(os.pathsep)[0], "pipe"), "w") as pipe:
    for line in open(sys.argv[1]):
        pipe.write(line.replace(f'"pid": {json.loads(line)["pid"]}', f'"pid": {os.getpid()}') if line.strip() else line)
sys.exit(int(sys.argv[2]))
"""
LOST_WORKER = """
import robust_tpu
with robust_tpu.Watchdog() as watchdog:
    watchdog.beat(7)
raise robust_tpu.StallError(robust_tpu.StallReport("step", 2, 1, "worker not answering"))
"""
# The release, its sample of messages, the script that sent them, and what the supervisor logs.
CASES = [
    pytest.param(
        FIRST,
        "messages",
        LOST_WORKER,
        {"outcome": "preempted", "cause": "worker not answering, in phase 'step'", "exit_code": 75, "last_step": 7},
        id=f"{FIRST}-worker",
    ),
    *(
        pytest.param(SECOND, name, jobs.CHILDREN[name], logged, id=f"{SECOND}-{name}")
        for name, logged in SECOND.json("channel/logged.json").items()
    ),
]


def milestones(messages, keys):
    """The first message of each phase and of a stall, and the last of all. How many lie between is a matter of time."""
    found = {}
    for message in messages:
        found.setdefault("stall" if message.get("stall") else message.get("phase") or "connected", message)
    return {name: {**dict.fromkeys(keys), **message} for name, message in {**found, "last": messages[-1]}.items()}


@pytest.mark.parametrize(("release", "name", "script", "logged"), CASES)
def test_the_supervisor_hears_a_released_child(release, name, script, logged, tmp_path):
    job, sample = Job(tmp_path), release.folder / f"channel/{name}.jsonl"
    result = job.run([sys.executable, "-I", "-c", REPLAY, sample, logged["exit_code"]], "--max-restarts", 0)
    (attempt,) = read_log(job.model_dir)
    assert lost_fields(attempt, logged, ()) == []
    assert result.returncode == logged["exit_code"]


@pytest.mark.parametrize(("release", "name", "script", "logged"), CASES)
def test_a_released_supervisor_hears_this_child(release, name, script, logged, tmp_path):
    result, sent = jobs.under_a_released_supervisor(release, tmp_path, script)
    samples = (release.folder / "channel").glob("*.jsonl")
    keys = {key for sample in samples for message in json_lines(sample.read_bytes()) for key in message}
    new, old = milestones(json_lines(sent), keys), milestones(release.lines(f"channel/{name}.jsonl"), keys)
    assert lost_fields(new, old, MEASURED) == []
    assert [(at, key) for at in old for key in MEASURED & keys if new[at][key] is None] == []
    assert result.returncode == logged["exit_code"]


@pytest.mark.parametrize(("release", "flags"), [(FIRST, []), (SECOND, jobs.FLAGS)], ids=[str(FIRST), str(SECOND)])
def test_a_released_child_finds_its_files_and_options(release, flags, tmp_path):
    job, copy = Job(tmp_path), tmp_path / "channel"
    job.run(["sh", "-c", 'cp -R "${PYTHONPATH%%:*}" "$0"', copy], *flags)
    assert (copy / "pipe").is_fifo()
    assert (copy / "stacks").is_file()
    assert "from robust_tpu.supervise.link import connect" in (copy / "sitecustomize.py").read_text()
    # A child of the first release fails on a key that it doesn't know.
    assert json.loads((copy / "options.json").read_text()) == release.json("channel/options.json")
    if release is not FIRST:
        more = json.loads((copy / "more_options.json").read_text().replace(str(tmp_path), "/data"))
        assert lost_fields(more, release.json("channel/more_options.json"), ()) == []


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_this_child_takes_its_deadline_from_a_released_supervisor(release, tmp_path):
    script = "import robust_tpu\nfor step in range(3):\n    robust_tpu.beat(step)\n"
    _, sent = jobs.under_a_released_supervisor(release, tmp_path, script)
    deadlines = {message["deadline"] for message in json_lines(sent) if message.get("phase") == "step"}
    assert deadlines == {release.json("channel/options.json")["step_timeout"]}


def test_this_child_follows_the_further_options_of_a_released_supervisor(tmp_path):
    jobs.under_a_released_supervisor(SECOND, tmp_path / "stall", jobs.CHILDREN["stall"])
    assert len(list(tmp_path.glob("stall/model/stall-*.json"))) == 1
    script = "import robust_tpu\nrobust_tpu.beat(1, loss=float('nan'))\n"
    result, sent = jobs.under_a_released_supervisor(SECOND, tmp_path / "nan", script)
    assert (result.returncode, json_lines(sent)[-1]["kind"]) == (65, "bad data")

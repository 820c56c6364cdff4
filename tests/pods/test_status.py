"""`robust-tpu status`, `--on-event`, and the records that they rest on."""

import concurrent.futures
import json
import os
import shutil
import sys

import pytest

from robust_tpu.base import storage
from robust_tpu.model_dir.attempts import LOG_FILE
from robust_tpu.watch.time_split import TimeSplit
from tests.supervise.harness import run_command
from tests.support import processes
from tests.support.bucket import Bucket

pytestmark = pytest.mark.stacks("estimator")
HOSTILE = "<script>alert(1)</script>\x1b]0;owned\x07"


def status(folder, *flags):
    result = processes.cli("status", folder, *flags)
    if "--json" in flags:
        return result.returncode, json.loads(result.stdout)
    return result.returncode, result.stdout


def test_a_run_is_seen_while_it_runs_and_afterwards_with_its_time_split(job):
    script = """
        def save_model(step):
            time.sleep(0.6), save(step)
        def batches():
            while True:
                yield time.sleep(0.058)
        for step, _ in zip(range(1 if attempt == 1 else 11, 31), batches()):
            time.sleep(0.113)  # The split is sampled, so a step must not keep time with the watchdog's ticks.
            robust_tpu.beat(step)
            if step % 10 == 0:
                save_model(step)
            if (attempt, step) == (1, 19):
                hang()
        mark("trained")
        while not (here / "seen").exists():
            time.sleep(0.1)
    """
    with job.started(job.python(script), "--step-timeout", 2) as run:
        job.wait_for("trained")
        processes.wait_until(lambda: status(job.model_dir, "--json")[1]["step"] == 30)
        code, running = status(job.model_dir, "--json")
        (job.folder / "seen").touch()
        assert run.wait(60) == 0
    assert (code, running["version"], running["state"], len(running["hosts"][0]["timeline"])) == (3, 1, "running", 2)
    assert 0 < running["rate"] < 11
    code, done = status(job.model_dir, "--json")
    assert (code, done["last_checkpoint"]["step"]) == (0, 30)
    assert [attempt["outcome"] for attempt in done["attempts"]] == ["stalled", "finished"]
    assert [kind for kind, seconds in done["time"].items() if not seconds] == ["compilation", "between_runs"]
    assert done["time"]["stalls"] >= 2
    wall = sum(attempt["seconds"] + attempt["waited_seconds"] for attempt in done["attempts"])
    assert sum(done["time"].values()) == pytest.approx(wall, rel=0.2)


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ("threading.Thread(target=sys.exit, args=[1]).start()", "finished"),
        ("try: sys.exit(1)\nexcept SystemExit: pass", "finished"),
        ("sys.exit()", "finished"),
        ("sys.exit('no')", "failed"),
        ("raise SystemExit(1)", "unknown"),
    ],
)
def test_an_unsupervised_script_is_called_finished_only_if_it_is_known_to_be(tmp_path, ending, outcome):
    script = f"""import os, sys, threading, time, robust_tpu\nrobust_tpu.guard_all(model_dir=sys.argv[1])
for step in range(10): robust_tpu.beat(step), time.sleep(0.1)
while not os.listdir(sys.argv[1]): robust_tpu.beat(10), time.sleep(0.1)
{ending}"""
    processes.run(sys.executable, "-c", script, tmp_path)
    code, summary = status(tmp_path, "--json")
    assert (code, summary["hosts"][0]["state"]) == (int(outcome != "finished"), outcome)


def test_a_jobs_text_stays_text(job):
    script = f"with robust_tpu.Watchdog(1) as w, w.phase({HOSTILE!r}, 0.5): hang()"
    job.run(job.python(script), "--max-restarts", 0)
    code, text = status(job.model_dir, "--html", job.folder / "page.html")
    page = (job.folder / "page.html").read_text()
    assert (code, "<script>" in text, "&lt;script&gt;" in page) == (1, True, True)
    assert [bad for bad in ("\x1b", "\x07") if bad in text + page] == []
    assert [bad for bad in ("<script", "src=", "href=", "url(") if bad in page] == []


def test_the_log_of_the_first_release_is_read(tmp_path):
    (sample,) = (processes.ROOT / "tests/released/samples").rglob("*attempts*.jsonl")
    shutil.copy(sample, tmp_path / LOG_FILE)
    with open(tmp_path / LOG_FILE, "a") as log:
        log.write('{"version": 1, "ru')
    code, job = status(tmp_path, "--json", "--html", tmp_path / "page.html")
    lines = [json.loads(line) for line in sample.read_text().splitlines()]
    assert (code, len(job["attempts"])) == (int(lines[-1]["outcome"] != "finished"), len(lines))
    assert job["time"]["steps_kept"] == pytest.approx(sum(line["kept_seconds"] for line in lines), abs=0.01)


def test_a_folder_with_no_job_is_neither_finished_nor_failed(tmp_path):
    result = processes.cli("status", tmp_path / "typo")
    assert (result.returncode, "holds no status" in result.stderr) == (78, True)


def test_a_script_may_insist_on_making_its_folder(tmp_path):
    script = "import os, sys, time; time.sleep(4); os.mkdir(sys.argv[1])"
    words = run_command(tmp_path / "model", "--max-restarts", 0)
    assert processes.run(*words, sys.executable, "-c", script, tmp_path / "model").returncode == 0


@pytest.mark.parametrize("far_side", ["guard_all", "run"])
def test_a_supervisor_hears_steps_on_another_machine_through_the_folder(job, far_side):
    script = """
        if sys.argv[1] == "guard_all":
            robust_tpu.guard_all(model_dir=model)
        for step in range(1, 91):
            time.sleep(0.1)
            robust_tpu.beat(step)
    """
    python, path = job.python(script)
    far = run_command(job.model_dir) if far_side == "run" else []
    like_ssh = ["env", f"PYTHONPATH={processes.ROOT}", *far, python, path, far_side]
    result = job.run(like_ssh, "--startup-timeout", 7, "--max-restarts", 0)
    assert (result.returncode, job.logged("last_step")[-1] > 70) == (0, True), result.stderr
    code, summary = status(job.model_dir, "--json")
    assert (code, summary["step"], len(summary["attempts"])) == (0, 90, 1)


def test_events_come_in_order_and_a_command_that_hangs_is_ended(job):
    listener = job.folder / "listen it.py"
    listener.write_text(
        "import os, sys, time\ntext = sys.stdin.read()\nassert text.strip() == os.environ['ROBUST_TPU_EVENT']\n"
        "print(text, end='', file=open(sys.argv[1], 'a'), flush=True)\ntime.sleep(3600 * ('finish' in text))"
    )
    tell = f"{sys.executable} '{listener}' '{job.folder}/$(events)'"
    result = job.run(job.python("sys.exit(75 if attempt == 1 else 0)"), "--on-event", tell, "--grace", 3)
    events = [json.loads(line) for line in (job.folder / "$(events)").read_text().splitlines()]
    assert [(event["event"], event["attempt"]) for event in events] == [("stall", 1), ("restart", 1), ("finish", 2)]
    assert (result.returncode, "Ending --on-event" in result.stderr) == (0, True)


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_lines_that_are_added_together_are_all_kept(tmp_path, monkeypatch, place):
    with Bucket(latency=0.02) as bucket, concurrent.futures.ThreadPoolExecutor(8) as writers:
        bucket.serve_gcsfs(monkeypatch)
        path = bucket.url("a folder/log") if place == "bucket" else os.fspath(tmp_path / "new/log")
        list(writers.map(lambda number: storage.append_line(path, b"%d" % number), range(8)))
        assert sorted(storage.read_bytes(path).split()) == [b"%d" % number for number in range(8)]


def test_a_long_attempts_split_is_exact_and_its_timeline_short():
    split = TimeSplit()
    for _ in range(20_000):
        split.add("steps_kept", 0.7)
        split.add("saving", 0.3)
    split.add("steps_kept", 5000)
    split.relabel_last(4000, "stalls")
    assert split.totals() == pytest.approx({"steps_kept": 15_000, "saving": 6000, "stalls": 4000})
    assert [kind for kind, _ in split.spans()] == ["steps_kept", "stalls"]

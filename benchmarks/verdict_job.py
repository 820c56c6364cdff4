"""A cheap job for `verdicts.py`: python verdict_job.py FOLDER PLAN. It resumes, steps, saves, and meets its fault."""

import atexit
import contextlib
import json
import os
import signal
import sys
import threading
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import robust_tpu

home, plan = Path(sys.argv[1]), SimpleNamespace(**json.loads(sys.argv[2]))
model, saved_step = home / "model", home / "saved_step"
model.mkdir(exist_ok=True)
with open(home / "starts", "a") as starts:
    starts.write("x")
attempt = (home / "starts").stat().st_size
start = int(saved_step.read_text()) if saved_step.exists() and plan.fault != "never resumes" else 0


def save(step):
    for name in plan.layout.split():
        path = model / plan.subfolder / name.format(step=step, epoch=step // plan.every)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"{}" if "METADATA" in name else os.urandom(64))
    saved_step.write_text(str(step))


def log_for_ever():
    while True:
        with open(model / plan.log, "a") as log:
            print("waiting for data", file=log)
        time.sleep(0.1)


def save_and_exit_on_term(step):
    signal.signal(signal.SIGTERM, lambda *_: (save(step), sys.exit(0)))
    os.kill(os.getpid(), signal.SIGTERM)


def swallow_stalls():
    while True:
        with contextlib.suppress(Exception):
            time.sleep(600)


def throw(error):
    raise error


FAULTS = {
    "dropped connection": lambda step: throw(ConnectionResetError("reset by peer")),
    "storage timeout": lambda step: throw(TimeoutError("no reply")),
    "flaky error": lambda step: throw(RuntimeError("NaN in the gradient")),
    "kill -9": lambda step: os.kill(os.getpid(), signal.SIGKILL),
    "TERM": lambda step: os.kill(os.getpid(), signal.SIGTERM),
    "TERM, save, exit 0": save_and_exit_on_term,
    "exit code": lambda step: sys.exit(1),
    "one hang": lambda step: time.sleep(600),
    "error at one step": lambda step: throw(KeyError("label")),
    "error in the data": lambda step: throw(ValueError("a bad record")),
    "error after training": lambda step: throw(FileNotFoundError("dev.tsv")),
    "corrupt data": lambda step: throw(zipfile.BadZipFile("shard-3")),
    "never resumes": lambda step: os.kill(os.getpid(), signal.SIGKILL),
    "crash loop": lambda step: ((model / "checkpoint_config.json").write_text(str(attempt)), os._exit(3)),
    "hang": lambda step: time.sleep(600),
    "hang that logs": lambda step: log_for_ever(),
    "swallowed hang": lambda step: swallow_stalls(),
    "frozen": lambda step: (os.kill(os.getpid(), signal.SIGSTOP), time.sleep(600)),
    "usage error": lambda step: __import__("argparse").ArgumentParser().parse_args(["--lr"]),
}


def strike(step):
    at = plan.strikes[min(attempt, len(plan.strikes)) - 1]
    if at is not None and step == at + start * plan.relative:
        FAULTS[plan.fault](step)


if plan.lingers == "thread":
    threading.Thread(target=time.sleep, args=[600]).start()
if plan.lingers == "exit handler":
    atexit.register(time.sleep, 600)
(model / "args.json").write_text(sys.argv[2])
with robust_tpu.Watchdog(2, 6, grace=2) if plan.beats else contextlib.nullcontext() as watchdog:
    for step in range(start + 1, plan.steps + 1):
        time.sleep(plan.step_seconds)
        if watchdog:
            watchdog.beat(step)
        if step % plan.every == 0 or step == plan.steps:
            save(step)
        strike(step)
strike(-1)
(home / "done").touch()

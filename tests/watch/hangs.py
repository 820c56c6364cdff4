"""Every kind of hang, for a process of its own: `python -m tests.watch.hangs hook|guard|stock NAME...`.

It prints a JSON line for each hang, and with the library it then exits as any script does.
"""

import json
import sys
import tempfile
import threading
import time

import tensorflow.compat.v1 as tf

import robust_tpu
from tests.support.workers import Worker

from . import jobs

STEP_TIMEOUT = 1.5
STOCK_PATIENCE = STEP_TIMEOUT + 4


def input_hang(make_input):
    return lambda train, fault: train(make_input, [jobs.After(fault)])


def step_stands_still(train, fault):
    train(jobs.ones, [jobs.After(fault), jobs.After(lambda: time.sleep(0.01), when=bool)], increment=0)


def worker_hang(*actions):
    def hang(train, fault):
        with Worker() as worker:

            def strike():
                fault()
                for action in actions:
                    action(worker)

            train(jobs.ones, [jobs.After(strike)], master=worker.target)

    return hang


def reset_loop(train, fault):
    """Each session makes one step, which is lost with it."""
    train(jobs.ones, [jobs.After(fault), jobs.After(jobs.reset_session, when=lambda run: run >= 3 and run % 2)])


HANGS = {
    "blocked-queue": input_hang(jobs.blocked_queue),
    "spinning-pipeline": input_hang(jobs.spinning),
    "blocked-generator": input_hang(jobs.blocked_generator),
    "step-stands-still": step_stands_still,
    "worker-killed": worker_hang(Worker.kill),
    "worker-frozen": worker_hang(Worker.freeze),
    "preempted": worker_hang(Worker.kill, lambda worker: jobs.reset_session()),
    "reset-loop": reset_loop,
}


def trainer(protection):
    """Trains on a TPUEstimator, or where there is none under a MonitoredTrainingSession."""

    def train(make_input, hooks, increment=1, master=""):
        if protection == "hook":
            hooks = [robust_tpu.StallHook(STEP_TIMEOUT, 60), *hooks]
        with tempfile.TemporaryDirectory() as folder:
            if not hasattr(tf, "estimator"):
                jobs.train_in_session(make_input, hooks, increment=increment, master=master, checkpoint_dir=folder)
                return
            estimator = jobs.make_estimator("TPUEstimator", folder, increment, master=master)
            if protection == "guard":
                robust_tpu.guard(estimator, STEP_TIMEOUT, 60)
            estimator.train(lambda params: make_input(), hooks=hooks, max_steps=10)

    return train


def with_library(name, protection):
    faults = []
    try:
        HANGS[name](trainer(protection), lambda: faults.append(time.monotonic()))
    except robust_tpu.StallError as error:
        report = error.report
        late = time.monotonic() - faults[0] - report.deadline_seconds
        say(name=name, cause=report.cause, phase=report.phase, step=report.last_step, late=late)


def without_library(names):
    """All at once, each on a thread, since none of them ends."""
    faults = {name: threading.Event() for name in names}
    threads = {}
    for name in names:
        threads[name] = threading.Thread(target=HANGS[name], args=(trainer("stock"), faults[name].set), daemon=True)
        threads[name].start()
        assert faults[name].wait(120), name
    time.sleep(STOCK_PATIENCE)
    say(still_hanging=[name for name in names if threads[name].is_alive()])
    time.sleep(60)  # The test kills this process together with its workers.


def say(**facts):
    print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    protection, *names = sys.argv[1:]
    if protection == "stock":
        without_library(names)
    else:
        for name in names:
            with_library(name, protection)

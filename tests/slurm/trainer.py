"""One host of a job that saves only when it gets TERM or USR1. A save takes three seconds, and a signal cuts it off."""

import os
import signal
import sys
import time
from pathlib import Path

import robust_tpu

HOME, HOST = Path(sys.argv[1]), os.environ["SLURM_PROCID"]
FOLDER = HOME / "model" / f"host-{HOST}"
received = []


def note(event, step):
    with open(HOME / f"events-{HOST}", "a") as events:
        print(event, step, file=events)


def save(step):
    time.sleep(3)
    if signal.SIGUSR1 in received:
        sys.exit("a warning signal came twice")
    (FOLDER / f"step-{step}").write_text("weights")
    note("saved", step)


def train():
    step = max((int(path.name[len("step-") :]) for path in FOLDER.glob("step-*")), default=0)
    note("started", step)
    while not (HOME / "enough").exists():
        step += 1
        robust_tpu.beat(step)
        time.sleep(0.1)
        if received:
            number = received.pop(0)
            save(step)
            if number == signal.SIGTERM:
                return


FOLDER.mkdir(parents=True, exist_ok=True)
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: received.append(number))
train()

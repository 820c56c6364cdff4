"""How true the shares of `robust-tpu status` are on real jobs that time themselves, and its cost on a large pod.

Run it on the current stack. Exits 1 if it misses a target.
"""

from __future__ import annotations

import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.status.jobs import Job
from tests.supervise.harness import run_command
from tests.support import processes

from . import ratios

# Each job notes how long its parts take. All that it does not note is start-up or its own work.
PRELUDE = """
import contextlib, json, os, sys, time, numpy as np
from pathlib import Path
model = Path(sys.argv[1])
def note(kind, seconds):
    with open(model.with_name("truth"), "a") as log:
        print(json.dumps([kind, seconds]), file=log)
def spend(kind, seconds):
    began = time.monotonic()
    time.sleep(seconds)
    note(kind, time.monotonic() - began)
def save_checkpoint(step):
    spend("saving", 1.5)
    (model / f"step-{step}").touch()
"""
JOBS = {
    "a loop with beat, a crash and a hang": """
import robust_tpu
first = max((int(path.name[5:]) for path in model.glob("step-*")), default=0)
attempt = len(list(model.parent.glob("start-*"))) + 1
model.with_name(f"start-{attempt}").touch()
def batches():
    while True:
        yield spend("input", 0.03)
last = {1: 160, 2: 230, 3: 300}[attempt]
for step, _ in zip(range(first + 1, 301), batches()):
    spend("steps_kept" if step <= last // 100 * 100 else "redone_steps", 0.07)
    robust_tpu.beat(step)
    if step % 100 == 0:
        save_checkpoint(step)
    if step == last and attempt == 1:
        os.kill(os.getpid(), 9)
    if step == last and attempt == 2:
        note("stalls", 6)
        time.sleep(3600)
""",
    "JAX, with a slow input and its own work": """
import jax
@jax.jit
def train_step(weights, batch):
    spend("compilation", 3)
    jax.debug.callback(lambda: spend("steps_kept", 0.05))
    return weights + batch, batch.sum()
def batches():
    for _ in range(100):
        spend("input", 0.05)
        yield np.ones(4)
weights = jax.numpy.zeros(4)
for epoch in range(1, 3):
    for batch in batches():
        weights, loss = train_step(weights, batch)
        float(loss), jax.effects_barrier()
    save_checkpoint(100 * epoch)
    time.sleep(3)
""",
    "Keras on TensorFlow, 10 steps a call": """
os.environ["KERAS_BACKEND"] = "tensorflow"
import keras, tensorflow as tf
from tensorflow.python.data.experimental.ops import testing
data = tf.data.Dataset.from_tensors((tf.ones((4, 3)), tf.ones(4))).repeat().apply(testing.sleep(50_000))
network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
network.compile("sgd", "mse", steps_per_execution=10)
network.fit(data, steps_per_epoch=600, verbose=0)
note("input", 600 * 0.05)
save_checkpoint(600)
""",
}
TIMED = ("steps_kept", "redone_steps", "input", "saving", "stalls", "compilation")


def worst_error(script: str) -> float:
    """In points, of any share."""
    with tempfile.TemporaryDirectory() as scratch:
        model, file = Path(scratch, "model"), Path(scratch, "train.py")
        model.mkdir()
        file.write_text(PRELUDE + script)
        run = processes.run(*run_command(model, "--step-timeout", 6), sys.executable, file, model)
        assert run.returncode == 0, run.stderr
        truth = collections.Counter()
        for kind, seconds in map(json.loads, Path(scratch, "truth").read_text().splitlines()):
            truth[kind] += seconds
        found = json.loads(processes.cli("status", model, "--json").stdout)
    shown = {kind: found["time"][kind] or 0.0 for kind in TIMED}
    print(", ".join(f"{kind} {shown[kind]:.1f} s for {truth[kind]:.1f}" for kind in TIMED))
    return max(100 * abs(shown[kind] - truth[kind]) / found["total_seconds"] for kind in TIMED)


def cost(job: Job, hosts: int) -> tuple[float, float]:
    """The seconds of CPU for the JSON and the page, and the page's megabytes."""
    with tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch, "page.html")
        words = [sys.executable, "-m", "robust_tpu", "status", job.write(Path(scratch), hosts=hosts), "--json"]
        reader = subprocess.Popen([*words, "--html", page], stdout=subprocess.DEVNULL)
        usage = os.wait4(reader.pid, 0)[2]
        return usage.ru_utime + usage.ru_stime, page.stat().st_size / 1e6


def main() -> int:
    targets = [(f"{name}: worst share, points off", worst_error(script), "<=", 5) for name, script in JOBS.items()]
    job = Job()
    for attempt in range(100):
        job.start(100 * attempt, wait=2).train(50).stay(9, phase="checkpoint").train(50).save().train(20).end()
    (few, _), (many, megabytes) = cost(job, 32), cost(job, 256)
    targets.append(("256 hosts with 100 attempts: seconds of CPU", many, "<=", 3))
    targets.append(("the same, over that of 32 hosts", many / few, "<=", 8))
    targets.append(("its page, in MB", megabytes, "<=", 2))
    return int(not ratios.report(targets))


if __name__ == "__main__":
    sys.exit(main())

"""Data-parallel training on loopback: `python trainers.py FRAMEWORK FOLDER PORT,... HOST COUNT`.

Neither sets up a watchdog. A file `fault-STEP` in the folder names a host and what befalls it there, once.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

STEPS = 70
SAVE_EVERY = 5
FOLDER = Path(sys.argv[2])
PORTS = sys.argv[3].split(",")
HOST = int(sys.argv[4])
COUNT = int(sys.argv[5])
MODEL_DIR = FOLDER / "model"


def batches(start):
    for step in range(start, STEPS):
        file = FOLDER / f"fault-{step}"
        host, fault = json.loads(file.read_text()) if file.exists() else (None, None)
        if host == HOST:
            time.sleep(1)
            file.unlink()
            if fault == "early":
                return
            inflict(fault)
        x = np.random.RandomState(step * COUNT + HOST).normal(size=(2, 3)).astype("float32")
        yield step + 1, x, x.sum(axis=1, keepdims=True)


def inflict(fault):
    if fault == "crash":
        raise ValueError("a crash")
    if fault == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "gone":
        (FOLDER / "kill-the-supervisor").touch()
    time.sleep(3600)


def hurry_if_alone():
    """Only to spare the test a start-up timeout that is long enough for the imports."""
    if (FOLDER / "alone").exists():
        sys.modules["robust_tpu"].guard_all(step_timeout=5, startup_timeout=5)


def with_jax():
    import jax
    import orbax.checkpoint as ocp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    hurry_if_alone()
    jax.distributed.initialize(f"127.0.0.1:{PORTS[0]}", COUNT, HOST, coordinator_bind_address=f"127.0.0.1:{PORTS[0]}")
    mesh = Mesh(jax.devices(), ("data",))
    by_rows = NamedSharding(mesh, PartitionSpec("data"))
    everywhere = NamedSharding(mesh, PartitionSpec())

    @jax.jit
    def train_step(weights, x, y):
        loss, gradient = jax.value_and_grad(lambda w: ((x @ w - y) ** 2).mean())(weights)
        return weights - 0.01 * gradient, loss

    options = ocp.CheckpointManagerOptions(save_interval_steps=SAVE_EVERY, enable_async_checkpointing=False)
    manager = ocp.CheckpointManager(MODEL_DIR, options=options)
    state = {"weights": jax.make_array_from_process_local_data(everywhere, np.zeros([3, 1], "float32"))}
    start = manager.latest_step() or 0
    if start:
        state = manager.restore(start, args=ocp.args.StandardRestore(state))
    weights = state["weights"]
    for step, *batch in batches(start):
        weights, loss = train_step(weights, *(jax.make_array_from_process_local_data(by_rows, x) for x in batch))
        float(loss)
        manager.save(step, args=ocp.args.StandardSave({"weights": weights}))
    return np.asarray(weights)


def with_tensorflow():
    cluster = {"worker": [f"127.0.0.1:{port}" for port in PORTS[:COUNT]]}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": HOST}})
    import tensorflow as tf

    hurry_if_alone()
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weights = tf.Variable(tf.zeros([3, 1]), aggregation=tf.VariableAggregation.MEAN)
    folder = MODEL_DIR if HOST == 0 else FOLDER / f"scratch-{HOST}"
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(weights=weights), folder, 2)
    latest = tf.train.latest_checkpoint(MODEL_DIR)
    manager.checkpoint.restore(latest)

    @tf.function
    def train_step(x, y):
        def replica():
            weights.assign_sub(0.01 * tf.matmul(x, x @ weights - y, transpose_a=True))

        strategy.run(replica)

    start = int(latest.rpartition("-")[2]) if latest else 0
    for step, x, y in batches(start):
        train_step(x, y)
        if "robust_tpu" in sys.modules:
            sys.modules["robust_tpu"].beat(step)
        if step % SAVE_EVERY == 0:
            manager.save(step)
    return weights.numpy()


if __name__ == "__main__":
    train = {"jax": with_jax, "tensorflow": with_tensorflow}[sys.argv[1]]
    np.save(FOLDER / f"weights-{HOST}.npy", train())

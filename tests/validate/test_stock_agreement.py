"""Our verdicts against those of the real TPUEstimator, which is run up to the call of model_fn."""

import collections
import random

import pytest
import tensorflow.compat.v1 as tf

from robust_tpu import validate_tpu_config

from .estimators import Input, ModelReached, cluster, estimator, standing_in, tpu
from .outcomes import errors, problems

pytestmark = pytest.mark.stacks("estimator", "legacy")

# Rows and columns of chips, devices on a chip, hosts.
SYSTEMS = {"v2-8": (2, 2, 2, 1), "v3-32": (4, 4, 2, 4), "v4-16": (2, 4, 1, 2), "v5litepod-4": (2, 2, 1, 1)}
CONFIGS = 400


def draw(rng):
    """Each setting is most often sound, so that single faults are common."""

    def mostly(sound, *others):
        return sound if rng.random() < 0.8 else rng.choice(others)

    tpu_type = rng.choice([*SYSTEMS, "v2-8", "v3-32"])
    rows, columns, per_chip, hosts = SYSTEMS[tpu_type]
    cores = rng.choice([None, None, None, 1, 2, 4, 8, 16, 64])
    input_mode = rng.choice([True, False, Input.PER_HOST_V2, Input.PER_HOST_V2, Input.BROADCAST, "PER_HOST_V2"])
    partitioned = cores and input_mode is Input.PER_HOST_V2 and rng.random() < 0.5
    options = {
        "num_cores_per_replica": None if input_mode is False else cores,
        "num_shards": mostly(None, 1, 4, 8, 32, max(rows * columns * per_chip // (cores or 1), 1)),
        "per_host_input_for_training": input_mode,
        "eval_training_input_configuration": mostly(Input.PER_HOST_V1, Input.SLICED),
        "input_partition_dims": [[1, mostly(cores, 1, 2, 3)], None] if partitioned else None,
        "cluster": cluster(**mostly({"worker": hosts}, {"tpu_worker": hosts}, {"w": hosts, "coordinator": 1})),
        "train_batch_size": mostly(64, 1, 6, 8, 12, 100),
        "eval_batch_size": mostly(64, None, 4, 8, 20),
        "predict_batch_size": mostly(64, None, 4, 8, 20),
        "eval_on_tpu": mostly(True, False),
    }
    return tpu_type, rng.choice(["train", "eval", "predict"]), mostly(10, 10, None, 10.0), options


def stock_error(subject, mode, steps):
    per_core = mode == "train" and subject.config.tpu_config.per_host_input_for_training is Input.PER_SHARD_V1

    def input_fn(params):
        batch = tf.zeros([params.get("batch_size", 1), 64])
        return batch if per_core else tf.data.Dataset.from_tensors(batch).repeat()

    try:
        if mode == "predict":
            next(subject.predict(input_fn))
        elif mode == "train":
            subject.train(input_fn, steps=steps)
        else:
            subject.evaluate(input_fn, steps=steps)
    except ModelReached:
        return None
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        return error
    raise AssertionError("model_fn was not called")


def test_a_seeded_grid_agrees_in_both_directions(tmp_path):
    rng = random.Random(0)
    seen = collections.Counter()
    disagreements = []
    for _ in range(CONFIGS):
        tpu_type, mode, steps, options = draw(rng)
        subject = estimator(model_dir=str(tmp_path), **options)
        found = problems(validate_tpu_config, subject, tpu_type=tpu_type, mode=mode, steps=steps, ignore=["local-path"])
        # Where a type may show other devices than these, its faults are warnings that say so.
        ours = [problem for problem in found if problem.severity == "error" or "not a problem if the v" in problem.rule]
        with standing_in(*SYSTEMS[tpu_type]):
            stock = stock_error(subject, mode, steps)
        seen.update({problem.code for problem in ours} or ["accepted"])
        if bool(ours) != bool(stock):
            disagreements.append((tpu_type, mode, steps, options, ours, stock))
    assert not disagreements, "\n".join(map(str, disagreements))
    assert CONFIGS / 4 < seen["accepted"] < CONFIGS * 3 / 4
    assert set(seen) == {
        *("accepted", "ambiguous-job", "bad-steps", "cores-per-replica", "indivisible-batch", "input-mode"),
        *("missing-batch-size", "multi-host-mode", "partition-dims", "wrong-num-shards"),
    }


@pytest.mark.parametrize("master", ["", "local", "my-tpu", "127.0.0.1:1", "grpc://127.0.0.1", "GRPC://127.0.0.1:1"])
def test_master_forms_agree_with_a_session(master):
    ours = errors(validate_tpu_config, tpu.RunConfig(master=master), use_tpu=False)
    try:
        tf.Session(master, graph=tf.Graph()).close()
    except tf.errors.OpError:
        assert [problem.code for problem in ours] == ["bad-master"]
    else:
        assert ours == []


@pytest.mark.parametrize("job", ["localhost", "worker"])
def test_soft_placement_does_not_excuse_an_absent_job(job):
    ours = errors(validate_tpu_config, estimator(master="", tpu_job_name=job), tpu_vm=True)
    with tf.Graph().as_default(), tf.Session(config=tf.ConfigProto(allow_soft_placement=True)) as session:
        with tf.device(f"/job:{job}/task:0/device:CPU:0"):
            op = tf.random.uniform([])
        try:
            session.run(op)
        except tf.errors.InvalidArgumentError:
            assert [problem.code for problem in ours] == ["unknown-job"]
        else:
            assert ours == []

"""Real TPUEstimators for TPUs that are not there."""

import contextlib
import itertools
from unittest import mock

import tensorflow.compat.v1 as tf
from tensorflow.python.tpu import tpu_system_metadata
from tensorflow.python.tpu.topology import Topology

tpu = tf.estimator.tpu
Input = tpu.InputPipelineConfig
IS_TF1 = tf.__version__.startswith("1.")
REMOTE = "grpc://tpu.invalid:8470"  # Never opened.


class ModelReached(Exception):
    """TensorFlow's checks of the configuration and the input all passed."""


def model_fn(features, labels, mode, params):
    raise ModelReached


def cluster(master=REMOTE, **jobs):
    spec = {job: [f"{job}-{task}.invalid:8470" for task in range(tasks)] for job, tasks in jobs.items()}
    return tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(spec), master=master)


def estimator(model_fn=model_fn, **options):
    """A sound estimator for a remote TPU with one host. Each option goes to the class that takes it."""
    tpu_options = {name: options.pop(name) for name in tpu.TPUConfig._fields if name in options}
    run_names = ("master", "evaluation_master", "cluster", "model_dir", "save_checkpoints_steps")
    run_options = {name: options.pop(name) for name in (*run_names, "save_checkpoints_secs") if name in options}
    if "master" not in run_options:
        run_options.setdefault("cluster", cluster(worker=1))
    run_options.setdefault("model_dir", "gs://my-bucket/model")
    config = tpu.RunConfig(tpu_config=tpu.TPUConfig(**tpu_options), **run_options)
    return tpu.TPUEstimator(model_fn, config=config, **{"train_batch_size": 128, **options})


@contextlib.contextmanager
def standing_in(rows, columns, devices_per_chip, hosts):
    """Answer TPUEstimator's query for its system with a grid of chips."""
    depth = [] if IS_TF1 else [1]
    shape = [rows, columns, *depth, devices_per_chip]
    # A host holds 2x2 chips.
    places = sorted(itertools.product(*map(range, shape)), key=lambda place: (place[0] // 2, place[1] // 2))
    per_host = len(places) // hosts
    by_host = [places[host * per_host : (host + 1) * per_host] for host in range(hosts)]
    topology = Topology(mesh_shape=shape, device_coordinates=by_host)
    metadata = mock.Mock(num_cores=len(places), num_hosts=hosts, num_of_cores_per_host=per_host, topology=topology)
    with mock.patch.object(tpu_system_metadata, "_query_tpu_system_metadata", return_value=metadata):
        yield

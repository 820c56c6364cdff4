"""A WT5 run unpacks an archive into a bucket in silence, then asks a v3-8 for 16 cores. Both are cured beforehand.

Run it on the estimator stack: python examples/wt5_silent_start.py
The bucket and the download server are on loopback, and the archive has 50 of the real one's 2,000 reviews.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For the emulator, which is not installed.

import robust_tpu
from benchmarks import prepare_movies
from tests.support import loopback
from tests.support.bucket import Bucket


def stock(movies, data_dir):
    import tensorflow as tf
    import tensorflow_datasets as tfds

    prepare_movies.allow_folder_renames()
    tf.io.gfile.makedirs(f"{data_dir}/movie_rationales")
    tfds.disable_progress_bar()  # In a log, they stand at 0% or 100% for most of the time.
    began = time.monotonic()
    movies(data_dir=data_dir).download_and_prepare()
    print(f"Stock TFDS took {time.monotonic() - began:.0f} s for a fortieth of the dataset.")

    tf_ops = sys.modules["tensorflow.python.framework.ops"]
    tf_ops.register_tensor_conversion_function = tf.register_tensor_conversion_function  # Mesh cannot import without.
    from mesh_tensorflow.transformer.utils import tpu_mesh_shape

    mesh = tpu_mesh_shape(tpu_topology="2x4", model_parallelism=1)
    print(f"Stock Mesh TensorFlow accepts 2x4 on a v3-8: a mesh of {mesh.size} cores.\n")
    return mesh.size == 16


def cured(movies, data_dir):
    builder = robust_tpu.prepare_tfds(movies, data_dir=data_dir)
    try:
        robust_tpu.validate_mesh(topology="2x4", model_parallelism=1, tpu_type="v3-8", batch_size=8)
    except robust_tpu.ConfigError as error:
        print(f"ConfigError: {error}")
        return builder.info.splits["train"].num_examples == 40
    return False


def main():
    loopback.confine()
    with Bucket(latency=0.03) as bucket, prepare_movies.served(50) as source, tempfile.TemporaryDirectory() as cache:
        env = dict(bucket.tensorflow_env(), ROBUST_TPU_CACHE=cache, TF_CPP_MIN_LOG_LEVEL="3", PYTHONWARNINGS="ignore")
        # TensorFlow chooses its gs:// client at import, so the rest runs in a process that knows the emulator.
        subprocess.run([sys.executable, "-u", __file__, bucket.url(), *map(str, source)], env=env, check=True)
    before = sum(request.name.startswith("stock") for request in bucket.requests)
    after = sum(request.name.startswith("cured") for request in bucket.requests)
    print(f"\nRequests to the bucket: {before} by stock TFDS, {after} by prepare_tfds.")
    if before <= 5 * after:
        sys.exit("prepare_tfds did not make far fewer requests")


def in_child(bucket, *source):
    movies = prepare_movies.builder_class(*source)
    if not stock(movies, os.path.join(bucket, "stock")):
        sys.exit("Mesh TensorFlow did not accept the wrong mesh")
    if not cured(movies, os.path.join(bucket, "cured")):
        sys.exit("The dataset was not built, or the wrong mesh was not refused")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        in_child(*sys.argv[1:])
    else:
        main()

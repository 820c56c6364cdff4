"""The datasets of `benchmarks.prepare`: TFDS's `movie_rationales` builder under several names, fed from loopback.

Run as a program, it prepares datasets with stock TFDS: DATA_DIR DOWNLOAD_DIR NAME...
"""

import json
import os
import sys

import tensorflow_datasets as tfds

from . import prepare_movies


def register(name, *source):
    movies = prepare_movies.builder_class(*source)
    globals()[name] = type(movies)(name, (movies,), {"name": name, "__module__": __name__})


def prepare_with_stock(data_dir, download_dir, *names):
    for name in names:
        if data_dir.startswith("gs://"):
            import tensorflow as tf

            prepare_movies.allow_folder_renames()
            tf.io.gfile.makedirs(f"{data_dir}/{name}")  # TFDS 4.9.7 cannot start without it.
        tfds.builder(name, data_dir=data_dir).download_and_prepare(download_dir=download_dir or None)


for source in json.loads(os.environ["BENCHMARK_DATASETS"]):
    register(*source)

if __name__ == "__main__":
    prepare_with_stock(*sys.argv[1:])

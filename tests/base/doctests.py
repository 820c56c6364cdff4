"""Runs the docstrings' examples in the current folder, with the names and files that docs/api.md says they assume."""

import doctest
import importlib
import sys
import time
from pathlib import Path

import tensorflow as tf

import robust_tpu
from tests.prepare.builders import Toy
from tests.records import samples
from tests.support.processes import ROOT
from tests.watch import jobs


def modules():
    """`guard_all` changes the process, so its example runs last."""
    paths = [path for path in sorted((ROOT / "robust_tpu").rglob("*.py")) if ">>>" in path.read_text("utf-8")]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    return map(importlib.import_module, sorted(names, key=lambda name: name.endswith(".auto")))


def main():
    Path("train").mkdir()
    Path("train/a.txt").write_text("the cat sat\n" * 100)
    robust_tpu.write_vocabulary("train/*.txt", "vocab.txt")
    samples.write(Path("records"), [20, 12])
    model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    names = {"robust_tpu": robust_tpu, "tf": tf, "time": time, "MyBuilder": Toy, "model": model}
    names.update(dataset=tf.data.Dataset.from_tensors(([[1.0]], [[1.0]])), input_fn=lambda params: jobs.ones())
    failed = 0
    for module in modules():
        names["estimator"] = jobs.make_estimator("Estimator", Path(module.__name__).resolve())
        failed += doctest.testmod(module, extraglobs=names).failed
    return failed


if __name__ == "__main__":
    sys.exit(main())

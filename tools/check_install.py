"""Install the package as users do, and use it outside the checkout. Unlike the tests, this needs the package index."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from envs import ROOT, find_python, find_uv, run

TFDS_OF_THE_T5_EXTRA = "tensorflow-datasets==4.9.3"
OTHERS = "beam,gcs,cloud,sentencepiece,tokenizers,parquet,zstd"
# The README's table: a Python, what the user already has, and the extras.
COMBINATIONS = [
    ("3.11", None, "t5"),
    ("3.13", "tensorflow-cpu numpy<2.6", f"tfds,{OTHERS}"),
    ("3.13", None, "tensorflow,tfds"),
    ("3.11", None, "estimator,tfds"),
    ("3.11", None, f"estimator,tfds,{OTHERS}"),
    ("3.7", None, "estimator"),
]
IMPORTS = {
    "tensorflow": "import tensorflow",
    "estimator": "import tensorflow.compat.v1 as tf; tf.estimator.tpu.TPUEstimator, robust_tpu.guard",
    "tfds": "import tensorflow, tensorflow_datasets as tfds; tfds.builder_cls('mnist'), robust_tpu.prepare_tfds",
    "beam": "import apache_beam",
    "gcs": "import gcsfs",
    "cloud": "import google.cloud.tpu_v2",
    "sentencepiece": "import sentencepiece",
    "tokenizers": "import tokenizers",
    "parquet": "import pyarrow.parquet",
    "zstd": "import zstandard",
}
USE = """
import pathlib, robust_tpu
assert pathlib.Path(robust_tpu.__file__).with_name("py.typed").exists()
pathlib.Path("a.txt").write_text("the cat sat")
robust_tpu.write_vocabulary("a.txt", "vocab.txt", progress="none")
data = robust_tpu.ShardedLMDataset("a.txt", robust_tpu.Vocabulary("vocab.txt"), epochs=3, progress="none")
with robust_tpu.Watchdog():
    assert len(list(data.iter_batches(1, 2))) == 6
"""


def make_repository(folder):
    shutil.copytree(str(ROOT / "robust_tpu"), str(folder / "robust_tpu"), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(str(ROOT / name), str(folder))
    git = ("git", "-C", folder, "-c", "user.name=check", "-c", "user.email=check@example.invalid")
    run(*git, "init", "--quiet")
    run(*git, "add", ".")
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message", "The package")


def install(uv, version, folder, *requirements):
    """Make an environment, and install the requirements one after another."""
    print(f"Installing {' and then '.join(map(str, requirements))} on Python {version}", flush=True)
    run(uv, "venv", "--quiet", "--clear", "--no-project", "--python", find_python(uv, version), folder)
    for requirement in requirements:
        run(uv, "pip", "install", "--quiet", "--python", folder / "bin/python", requirement)


def use(folder, program, *arguments):
    env = dict(os.environ, ROBUST_TPU_CACHE=str(folder), NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3")
    subprocess.run([str(folder / "bin" / program), *arguments], cwd=str(folder), env=env, check=True, timeout=300)


def check_without_extras(uv, requirement, version, folder):
    install(uv, version, folder, requirement)
    use(folder, "robust-tpu", "check", "--tpu-type", "v3-8", "--batch-size", "128")
    use(folder, "robust-tpu", "run", "--model-dir", "model", "--", str(folder / "bin/python"), "-c", USE)


def check_extras(uv, wheel, scratch, combination):
    version, present, extras = combination
    folder = scratch / f"extras-{COMBINATIONS.index(combination)}"
    install(uv, version, folder, *(present or "").split(), f"robust-tpu[{extras}] @ {wheel.as_uri()}")
    if present and list(folder.glob("lib/*/site-packages/tensorflow-[0-9]*.dist-info")):
        sys.exit(f"[{extras}] installed a second TensorFlow over {present}.")
    if extras == "t5":
        train_t5(uv, folder)
    else:
        use(folder, "python", "-c", "\n".join(["import robust_tpu", *map(IMPORTS.get, extras.split(","))]))


def train_t5(uv, folder):
    """The commands of docs/t5.md. The extra brings another TFDS than the tests' stack has."""
    run(uv, "pip", "install", "-q", "--python", folder / "bin/python", "--reinstall", "--no-deps", TFDS_OF_THE_T5_EXTRA)
    shutil.copy(str(ROOT / "examples/tiny_t5_task.py"), str(next(folder.glob("lib/*/site-packages"))))
    flags = ["--model_dir=model", "--t5_tfds_data_dir=tfds", "--module_import=tiny_t5_task"]
    t5 = [str(folder / "bin/t5_mesh_transformer"), *flags, f"--gin_file={ROOT / 'examples/tiny_t5.gin'}"]
    use(folder, "robust-tpu", "run", "--model-dir", "model", "--max-restarts", "0", "--", *t5)
    if not (folder / "model/model.ckpt-20.index").exists():
        sys.exit("T5 ended without its last checkpoint.")


def main(scratch):
    uv = find_uv()
    make_repository(scratch / "source")
    check_without_extras(uv, f"robust-tpu @ git+{(scratch / 'source').as_uri()}", "3.13", scratch / "from-git")
    run(uv, "build", "--quiet", "--wheel", "--python", find_python(uv, "3.13"), scratch / "source")
    wheel = next(scratch.glob("source/dist/*.whl"))
    check_without_extras(uv, wheel, "3.7", scratch / "from-wheel")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(functools.partial(check_extras, uv, wheel, scratch), COMBINATIONS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

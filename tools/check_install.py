"""Install the package as users do, and use it outside the checkout. Unlike the tests, this needs the package index."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from envs import ROOT, VENVS, find_python, find_uv, run

TFDS_OF_THE_T5_EXTRA = "tensorflow-datasets==4.9.3"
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


def install_and_use(uv, requirement, version, folder):
    print(f"Installing {requirement} on Python {version}", flush=True)
    run(uv, "venv", "--quiet", "--no-project", "--python", find_python(uv, version), folder)
    python, command = str(folder / "bin/python"), str(folder / "bin/robust-tpu")
    run(uv, "pip", "install", "--quiet", "--python", python, requirement)
    outside = {"cwd": str(folder), "env": dict(os.environ, ROBUST_TPU_CACHE=str(folder)), "check": True}
    subprocess.run([command, "check", "--tpu-type", "v3-8", "--batch-size", "128"], **outside)
    subprocess.run([command, "run", "--model-dir", "model", "--", python, "-c", USE], **outside)


def train_t5_on_the_extras_tfds(uv, folder):
    print(f"Running T5 on {TFDS_OF_THE_T5_EXTRA}", flush=True)
    python = VENVS / "estimator/bin/python"
    run(uv, "pip", "install", "--quiet", "--python", python, "--no-deps", "--target", folder, TFDS_OF_THE_T5_EXTRA)
    run("env", f"PYTHONPATH={folder}", python, "-m", "pytest", "-q", "tests/t5/test_command.py", "-k", "mixture")


def main(scratch):
    uv = find_uv()
    make_repository(scratch / "source")
    install_and_use(uv, f"robust-tpu @ git+{(scratch / 'source').as_uri()}", "3.13", scratch / "from-git")
    run(uv, "build", "--quiet", "--wheel", "--python", find_python(uv, "3.13"), scratch / "source")
    install_and_use(uv, next(scratch.glob("source/dist/*.whl")), "3.7", scratch / "from-wheel")
    train_t5_on_the_extras_tfds(uv, scratch / "tfds")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

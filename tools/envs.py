"""Make the environments under .venvs/, fetch their Pythons, or refresh their pins. Needs only the standard library."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENVS = (ROOT / ".venvs").resolve()  # If it is a link, no environment depends on the link.
STACKS = {"estimator": "3.11", "legacy": "3.7", "current": "3.13"}
TRAINERS = {"trainers-jax": "3.12", "trainers-tensorflow": "3.11", "trainers-torch": "3.11"}
PYTHONS = {**STACKS, **TRAINERS, "torch": "3.11", "browser": "3.11", "lint": "3.11", "docs": "3.11"}
OLDEST_CLIENT = "google-cloud-tpu==1.18.0"  # The lowest that pyproject.toml allows.
UV = "uv==0.13.15"


def run(*command):
    if subprocess.call([str(word) for word in command], cwd=str(ROOT)) != 0:
        sys.exit("Set-up stopped: this command failed, for the reason above:\n  " + " ".join(map(str, command)))


def output(*command):
    """What the command prints, or None if it fails."""
    done = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    return done.stdout.decode().strip() if done.returncode == 0 else None


def find_uv():
    """The uv on PATH, or else one installed under .venvs/."""
    home = VENVS / "uv"
    uv = home / "bin" / "uv"
    if uv.exists() or shutil.which("uv"):
        return uv if uv.exists() else "uv"
    if output(sys.executable, "-m", "venv", home) is not None:
        run(home / "bin" / "python", "-m", "pip", "install", "--quiet", UV)
    elif output(sys.executable, "-m", "pip", "--version"):
        run(sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", home, UV)
    else:
        sys.exit(f"{sys.executable} has neither venv nor pip. Install one (Debian: python3-venv), or put uv on PATH.")
    return uv


def fetch_python(version):
    """conda-forge's Python of this version, or None without conda. It imports TensorFlow faster than pyenv's."""
    home = VENVS / f"python{version}"
    python = home / "bin" / "python"
    conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    if conda and not python.exists():
        run(conda, "create", "-qy", "-p", home, "--override-channels", "-c", "conda-forge", f"python={version}")
    return python if conda else None


def find_python(uv, version):
    """A fetched or installed Python of this version, or else one that uv or conda-forge provides."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [*VENVS.glob(f"python{version}/bin/python"), *sorted(pyenv.glob(f"versions/{version}.*/bin/python"))]
    if found:
        return found[0]
    find = (uv, "python", "find", "--system", "--no-project", version)
    if output(*find):
        return output(*find)
    print(f"Fetching Python {version}", flush=True)
    if output(uv, "python", "install", "--no-bin", version) is not None:
        return output(*find)
    return fetch_python(version) or sys.exit(
        f"Python {version} is missing and could not be fetched. Put python{version} on PATH, or install conda."
    )


def sources(name):
    """PyPI has no CPU build of PyTorch. Let uv look where pip would, or else in PyTorch's own index."""
    if not name.endswith("torch"):
        return []
    links = os.environ.get("PIP_FIND_LINKS", "").split()
    return [f"--find-links={link}" for link in links] or ["--torch-backend=cpu"]


def make(uv, name):
    venv = VENVS / name
    python = venv / "bin" / "python"
    print(f"Setting up .venvs/{name} (Python {PYTHONS[name]})", flush=True)
    if not python.exists():
        run(uv, "venv", "--quiet", "--clear", "--no-project", "--python", find_python(uv, PYTHONS[name]), venv)
    install = (uv, "pip", "install", "--quiet", "--python", python, "--no-deps")
    run(*install, *sources(name), "--compile-bytecode", "-r", f"requirements/{name}.txt")
    if name in STACKS:  # The trainers get the checkout from PYTHONPATH.
        run(*install, "--editable", ".")
        run(python, "-m", "compileall", "-q", "robust_tpu")  # Under PYTHONDONTWRITEBYTECODE, each process would.
    if name == "estimator":  # A test puts this folder first on its path.
        run(*install, "--target", venv / "oldest-client", OLDEST_CLIENT)


def fetch(_uv, name):
    fetch_python(PYTHONS[name])


def pin(uv, name):
    # t5 requires tfds-nightly, which would overwrite the folder of tensorflow-datasets.
    flags = ["--quiet", "--no-header", "--no-annotate", "--no-emit-package", "tfds-nightly"]
    if name == "current":  # Likewise, tf-keras requires tensorflow, and this stack has tensorflow-cpu.
        flags += ["--no-emit-package", "tensorflow"]
    files = [f"requirements/{name}.in", "-o", f"requirements/{name}.txt"]
    run(uv, "pip", "compile", "--python", find_python(uv, PYTHONS[name]), *flags, *sources(name), *files)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    actions = {"fetch": fetch, "make": make, "pin": pin}
    parser.add_argument("action", choices=sorted(actions))
    parser.add_argument("names", nargs="+", choices=sorted(PYTHONS))
    args = parser.parse_args()
    uv = find_uv()
    for name in args.names:
        actions[args.action](uv, name)


if __name__ == "__main__":
    main()

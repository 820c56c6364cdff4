"""A script sees under the supervisor what it sees without it."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import processes

REPORT = """
import json, os, signal, sys, threading
print(json.dumps({
    "argv": sys.argv,
    "name": __name__,
    "main": sorted(vars(sys.modules["__main__"])),
    "path": sys.path,
    "environment": dict(os.environ),
    "folder": os.getcwd(),
    "heavy": sorted({"tensorflow", "numpy", "absl", "psutil", "fsspec", "logging"} & set(sys.modules)),
    "sitecustomize": getattr(sys.modules.get("sitecustomize"), "__file__", None),
    "customized": getattr(sys, "customized", 0),
    "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
    "threads": threading.active_count(),
    "descriptors": [os.isatty(number) for number in range(3)],
    "input": sys.stdin.read(),
}))
print("to stderr", file=sys.stderr)
"""
WORDS = ["--", "--model-dir", "a b", "$HOME; *", "", "--help", "é"]


@pytest.mark.parametrize(
    ("form", "customize"), [("script", False), ("script", True), ("-m", False), ("-c", True), ("console script", False)]
)
def test_the_script_sees_no_difference(job, form, customize):
    script = job.folder / "report.py"
    script.write_text(f"#!{sys.executable}\n{REPORT}")
    script.chmod(0o755)
    (job.folder / "input").write_text("typed")
    env = dict(os.environ, LC_ALL="C.UTF-8", PYTHONDONTWRITEBYTECODE="1")
    if customize:
        (job.folder / "site").mkdir()
        (job.folder / "site/sitecustomize.py").write_text(
            "import sys; sys.customized = getattr(sys, 'customized', 0) + 1"
        )
        env["PYTHONPATH"] = str(job.folder / "site")
    forms = {"script": [script], "-m": ["-m", "report"], "-c": ["-c", REPORT]}
    command = [sys.executable, *forms[form], *WORDS] if form in forms else [script, *WORDS]

    def report(run, *words):
        with open(job.folder / "input") as stdin:
            result = run(*words, env=env, cwd=job.folder, stdin=stdin)
        assert result.stderr.startswith("to stderr\n")
        assert "not guarded" not in result.stderr
        return json.loads(result.stdout)

    supervised = report(job.run, command)
    assert supervised == report(processes.run, *command)
    assert (supervised["customized"], supervised["input"]) == (customize, "typed")


def test_a_script_that_exits_at_once_does_so_in_silence(job):
    loop = 'for run in $(seq 20); do "$0" -c pass || exit; done'
    result = job.run(["sh", "-c", loop, sys.executable])
    assert result.returncode == 0
    assert re.match(r"\S+ \S+ robust-tpu: Summary\n", result.stderr), result.stderr


def test_a_traceback_is_the_scripts_own(job):
    command = job.python("1 / 0")
    assert job.run(command, "--max-restarts", 0).stderr.startswith(processes.run(*command).stderr)


def test_a_subprocess_of_the_script_is_not_taken_for_the_trainer(job):
    failing = "import robust_tpu; raise robust_tpu.CorpusError('bad')"
    result = job.run(job.python(f"print(subprocess.call([sys.executable, '-c', {failing!r}]))"))
    assert (result.returncode, result.stdout) == (0, "1\n")


def test_a_script_may_close_descriptors_that_it_does_not_know(job):
    result = job.run(
        job.python("os.closerange(3, 1000); raise KeyError('x')"), "--max-restarts", 0, stdout=subprocess.DEVNULL
    )
    assert (result.returncode, job.logged("cause")) == (1, ["KeyError: 'x'"])

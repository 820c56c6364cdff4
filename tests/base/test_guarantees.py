"""docs/guarantees.md says only what the tests hold."""

import ast
import platform
import re

import pytest

from tests.supervise.harness import Job
from tests.support import processes

PAGE = (processes.ROOT / "docs/guarantees.md").read_text("utf-8")
# How each kind of error is made.
ERRORS = {
    "StallError": "StallError(robust_tpu.StallReport('step', idle_seconds=2, deadline_seconds=1))",
    "ConfigError": "ConfigError([Problem('bad-argument', 'field', 1, 'rule', 'Fix.')])",
    "MissingExtraError": "MissingExtraError('missing')",
    "CorpusError": "CorpusError('bad')",
    "PrepareError": "PrepareError('bad')",
    "TrainingError": "TrainingError('bad')",
}


def section(title):
    return PAGE.split(f"## {title}\n")[1].split("\n## ")[0]


def rows(title):
    lines = [line for line in section(title).splitlines() if line.startswith("| `")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def runs_in_ci(name):
    path, function = name.split("::")
    for node in ast.parse((processes.ROOT / path).read_text("utf-8")).body:
        if getattr(node, "name", None) == function:
            return all(getattr(mark, "attr", None) != "long" for mark in node.decorator_list)
    return False


def test_every_guarantee_names_tests_that_run_in_ci():
    guarantees = section("You can rely on").split("\n- ")[1:]
    assert guarantees
    for guarantee in guarantees:
        names = re.findall(r"tests/\S+::\w+", guarantee)
        assert names, guarantee
        assert [name for name in names if not runs_in_ci(name)] == []


def test_a_missing_test_and_one_outside_ci_are_noticed():
    assert not runs_in_ci("tests/base/test_guarantees.py::test_nothing")
    assert not runs_in_ci(
        "tests/supervise/test_chaos.py::test_a_disturbed_run_ends_with_the_weights_of_an_undisturbed_one"
    )


def test_this_stack_has_the_versions_that_are_listed(stack):
    import tensorflow as tf

    listed = {row[0].strip("`"): row for row in rows("Supported stacks")}
    _, python, tensorflow, *_ = listed[stack]
    assert platform.python_version().startswith(f"{python}.")
    assert tf.__version__.startswith(tensorflow.split(",")[0] + ".")


def listed_errors():
    for names, meaning, code, restarts in rows("Errors and exit codes"):
        for name in sorted(ERRORS.keys() & re.findall(r"`(\w+)`", names)):
            error = f"transient({ERRORS[name]})" if "transient" in meaning else ERRORS[name]
            yield pytest.param(error, int(code), restarts == "Yes", id=f"{name}-{code}")


@pytest.mark.stacks("estimator")
@pytest.mark.parametrize(("error", "code", "restarts"), list(listed_errors()))
def test_each_error_has_its_exit_code_and_is_restarted_as_listed(tmp_path, error, code, restarts):
    job = Job(tmp_path)
    imports = "from robust_tpu.errors import *; from robust_tpu.base.failures import transient"
    result = job.run(job.python(f"{imports}; raise {error}"), "--max-restarts", 1)
    assert (result.returncode, job.logged("exit_code")) == (code, [code] * (1 + restarts))

"""Each hang in a process of its own, with the library and without."""

import json
import sys

import pytest

from tests.support import processes

pytestmark = pytest.mark.stacks("estimator", "legacy")
CAUSES = {
    "blocked-queue": "waiting for input",
    "spinning-pipeline": "waiting for input",
    "blocked-generator": "waiting for input",
    "step-stands-still": "step not advancing",
    "reset-loop": "session keeps resetting",
    "worker-killed": "worker not answering",
    "worker-frozen": "worker not answering",
    "preempted": "worker not answering",
}


@pytest.mark.parametrize(
    "protection", ["hook", pytest.param("guard", marks=[pytest.mark.stacks("estimator"), pytest.mark.long])]
)
def test_every_hang_raises_in_time_with_its_cause_and_the_process_exits_normally(protection):
    result = processes.python("-m", "tests.watch.hangs", protection, *CAUSES, timeout=280)
    assert result.returncode == 0, result.stderr
    stalls = [json.loads(line) for line in result.stdout.splitlines()]
    assert {stall["name"]: stall["cause"] for stall in stalls} == CAUSES
    assert all(stall["late"] < 2 for stall in stalls), stalls


@pytest.mark.stacks("estimator")
def test_every_hang_really_hangs_without_the_library():
    names = sorted(CAUSES, key=lambda name: name.startswith(("spin", "reset")))  # The busy ones last.
    command = (sys.executable, "-m", "tests.watch.hangs", "stock", *names)
    with processes.started(*command, stderr=None) as process:
        assert json.loads(process.stdout.readline()) == {"still_hanging": names}

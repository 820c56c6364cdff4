import pytest

from tests.support.processes import ROOT, python

pytestmark = pytest.mark.stacks("estimator")


def test_the_example_shows_the_freeze_and_then_the_cure():
    result = python(ROOT / "examples/t5_preempted.py", timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "neither gone on nor exited" in result.stdout
    assert "preempted: worker not answering" in result.stdout

"""The examples of hangs and of training on the CPU. They are slow, so they are among the first tests to start."""

import pytest

from tests.support import processes


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("example", "lines"),
    [
        pytest.param("demo.py", ["All five parts worked."], marks=pytest.mark.stacks("estimator")),
        pytest.param(
            "t5_preempted.py",
            ["neither gone on nor exited", "preempted: worker not answering"],
            marks=pytest.mark.stacks("estimator"),
        ),
        pytest.param(
            "t2t_silent_cpu.py",
            ["the session has no GPU", "exited 78 before the first step"],
            marks=pytest.mark.stacks("legacy"),
        ),
        pytest.param("keras_stall.py", ["block_until_ready"], marks=pytest.mark.stacks("current")),
    ],
)
def test_example(example, lines):
    result = processes.python(processes.ROOT / "examples" / example, timeout=580)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line for line in lines if line not in result.stdout] == []

"""`fit_arguments` of both datasets, and of a mixture."""

import contextlib
import json
import os
import signal
import sys

import pytest

from tests.support.loopback import free_port
from tests.support.processes import python, started, wait_until

pytestmark = pytest.mark.stacks("estimator", "current")


@pytest.mark.parametrize(
    ("library", "backend"),
    [
        pytest.param("keras", "tensorflow", marks=pytest.mark.stacks("estimator")),
        pytest.param("keras", "jax", marks=pytest.mark.stacks("current")),
        pytest.param("keras", "tensorflow", marks=[pytest.mark.stacks("current"), pytest.mark.long]),
        pytest.param("tf_keras", "tensorflow", marks=[pytest.mark.stacks("current"), pytest.mark.long]),
    ],
)
def test_fit_resumes_after_a_backup_with_the_weights_of_an_undisturbed_run(tmp_path, library, backend):
    result = python("-m", "tests.records.keras_job", library, cwd=tmp_path, env=dict(os.environ, KERAS_BACKEND=backend))
    assert result.returncode == 0, result.stderr[-4000:]
    for undisturbed, resumed in json.loads(result.stdout.splitlines()[-1]):
        assert undisturbed[0] == 30 and undisturbed[1] > 0
        assert resumed == pytest.approx(undisturbed, rel=1e-6)


@pytest.mark.stacks("current")
def test_two_processes_under_data_parallel_see_each_token_once_an_epoch_and_resume_exactly(tmp_path):
    def train(folder, last_step=-1):
        port, env = free_port(), dict(os.environ, KERAS_BACKEND="jax")
        with contextlib.ExitStack() as stack:
            commands = [(sys.executable, "-m", "tests.records.keras_host", n, port, folder, last_step) for n in (0, 1)]
            hosts = [stack.enter_context(started(*command, cwd=tmp_path, env=env)) for command in commands]
            if last_step > 0:
                wait_until(lambda: any(host.poll() == -signal.SIGKILL for host in hosts), timeout=180)
                return None
            outputs = [host.communicate(timeout=180) for host in hosts]
        assert [host.returncode for host in hosts] == [0, 0], outputs
        return [json.loads(out.splitlines()[-1]) for out, _ in outputs]

    (tmp_path / "text").write_text(" ".join(map(str, range(1, 384))) + "\n")
    undisturbed = train("undisturbed")
    assert [host["seen"] for host in undisturbed] == [[3] * 384] * 2
    train("killed", last_step=10)
    assert json.loads((tmp_path / "killed/0/training_metadata.json").read_text()) == {"epoch": 1, "batch": 1}
    assert train("killed") == undisturbed

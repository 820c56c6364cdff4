"""check_step refuses none of the steps that these libraries run on TPUs."""

import os

import pytest

from tests.support import processes

from .harness import ENV, RUN_SECONDS
from .programs import SCRIPTS

pytestmark = pytest.mark.timeout(2 * RUN_SECONDS)


@pytest.mark.parametrize(
    ("environment", "backend", "command", "steps"),
    [
        ("tensorflow", "jax", "keras_hub.py", 6),
        ("tensorflow", "tensorflow", "keras_hub.py", 6),
        ("tensorflow", "tensorflow", "model_garden.py", 5),
        ("jax", "jax", "maxtext.py v5p-16 model_name=llama2-7b attention=dot_product", 1),
    ],
)
def test_each_step_is_lowered_and_none_is_refused(tmp_path, environment, backend, command, steps):
    python = processes.ROOT / ".venvs" / f"trainers-{environment}" / "bin" / "python"
    script, *arguments = command.split()
    env = {**os.environ, **ENV, "KERAS_BACKEND": backend}
    done = processes.run(python, SCRIPTS / f"steps_{script}", *arguments, env=env, cwd=tmp_path, timeout=RUN_SECONDS)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("lowered for XLA") == steps, done.stdout

"""`fit_arguments` of both datasets."""

import json
import os

import pytest

from tests.support.processes import python

pytestmark = pytest.mark.stacks("estimator", "current")


@pytest.mark.parametrize(
    ("library", "backend"),
    [("keras", "tensorflow"), pytest.param("keras", "jax", marks=pytest.mark.stacks("current"))],
)
def test_fit_resumes_after_a_backup_with_the_weights_of_an_undisturbed_run(tmp_path, library, backend):
    result = python("-m", "tests.records.keras_job", library, cwd=tmp_path, env=dict(os.environ, KERAS_BACKEND=backend))
    assert result.returncode == 0, result.stderr[-4000:]
    for undisturbed, resumed in json.loads(result.stdout.splitlines()[-1]):
        assert undisturbed[0] == 30 and undisturbed[1] > 0
        assert resumed == pytest.approx(undisturbed, rel=1e-6)

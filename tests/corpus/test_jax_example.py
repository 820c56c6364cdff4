import shutil

import pytest

from tests.support.processes import ROOT, python

from .samples import write
from .subword_models import DOCUMENTS, json_lines, saved

pytestmark = pytest.mark.stacks("current")


def test_the_example_learns_and_resumes_with_the_same_losses(tmp_path):
    shard = write(tmp_path / "a.jsonl", json_lines(DOCUMENTS * 3))

    def losses():
        result = python(
            ROOT / "examples/jax_language_model.py", shard, saved("sentencepiece", tmp_path)[0], "model", cwd=tmp_path
        )
        assert result.returncode == 0, result.stderr
        return [float(line.split()[-1]) for line in result.stdout.splitlines()]

    undisturbed = losses()
    assert undisturbed[-1] < undisturbed[0]
    for checkpoint in (tmp_path / "model").iterdir():
        if checkpoint.name != "50":
            shutil.rmtree(checkpoint)
    assert losses() == undisturbed[1:]

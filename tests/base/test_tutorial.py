"""docs/tutorial.md, from its first command to its last."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import processes

pytestmark = pytest.mark.stacks("current")

BLOCK = re.compile(r'^```(?:python title="(.*?)"|console)\n(.*?)^```', re.MULTILINE | re.DOTALL)
COMMAND_AND_OUTPUT = re.compile(r"^\$ (.*)\n((?:[^$].*\n)*)", re.MULTILINE)
FINAL_LOSS = re.compile(r"(?<=with loss )\d+\.\d{6}")  # Its value depends on the Python and the processor.


def in_order(expected):
    """A pattern for these lines with any others between them, in which "..." stands for any text."""
    patterns = []
    for line in expected.splitlines():
        parts = [re.escape(part.strip()) for part in line.split("...")]
        patterns.append(".*".join(parts))
    return r"[\s\S]*?".join(patterns)


def test_each_command_prints_what_the_tutorial_shows_and_the_restart_changes_no_loss(tmp_path):
    env = dict(os.environ, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", PYTHONUNBUFFERED="1")
    losses = []
    for file_name, text in BLOCK.findall((processes.ROOT / "docs/tutorial.md").read_text("utf-8")):
        if file_name:
            (tmp_path / file_name).write_text(text)
        for command, expected in COMMAND_AND_OUTPUT.findall(text):
            result = processes.run("sh", "-c", f"{command} 2>&1", cwd=tmp_path, env=env)
            assert re.search(in_order(FINAL_LOSS.sub("...", expected)), result.stdout), result.stdout
            exit_code = 78 if expected.startswith("error") else 0
            assert result.returncode == exit_code, result.stdout
            losses += FINAL_LOSS.findall(result.stdout)
    undisturbed, restarted = losses
    assert restarted == undisturbed
    assert "waiting for input" in (tmp_path / "status.html").read_text("utf-8")

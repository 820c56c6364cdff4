"""docs/tutorial.md, from its first command to its last."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import processes

pytestmark = pytest.mark.stacks("current")

BLOCK = re.compile(r'^```(?:python title="(.*?)"|console)\n(.*?)^```', re.MULTILINE | re.DOTALL)


def in_order(expected):
    """A pattern for these lines with any others between them, in which "..." stands for any text."""
    lines = [".*".join(re.escape(part.strip()) for part in line.split("...")) for line in expected.splitlines()]
    return r"[\s\S]*?".join(lines)


def test_each_command_prints_what_the_tutorial_shows(tmp_path):
    env = dict(os.environ, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", PYTHONUNBUFFERED="1")
    for file_name, text in BLOCK.findall((processes.ROOT / "docs/tutorial.md").read_text("utf-8")):
        if file_name:
            (tmp_path / file_name).write_text(text)
        for command, expected in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
            result = processes.run("sh", "-c", f"{command} 2>&1", cwd=tmp_path, env=env)
            assert re.search(in_order(expected), result.stdout), result.stdout
            assert result.returncode == (78 if expected.startswith("error") else 0), result.stdout
    assert "waiting for input" in (tmp_path / "status.html").read_text("utf-8")

"""docs/codes.md against every problem that the package can raise."""

import ast
import re

from robust_tpu.validate.codes import CODES
from tests.support.processes import ROOT


def emitted(folder):
    """The codes in the calls that make a problem: the first argument of Problem, error or warning."""
    codes = set()
    for path in (ROOT / folder).rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(call, ast.Call) and _makes_problem(call.func) and path.name != "problems.py":
                code = next((word.value for word in call.keywords if word.arg == "code"), None) or call.args[0]
                codes.add(ast.literal_eval(code))  # A computed code fails here, as it could not be listed.
    return codes


def _makes_problem(function):
    if isinstance(function, ast.IfExp):
        return _makes_problem(function.body)
    return (
        getattr(function, "id", None) in ("Problem", "error", "warning") or getattr(function, "attr", "") == "Problem"
    )


def listed(text):
    return re.findall(r"^\| `([a-z-]+)` \|", text, re.MULTILINE)


def test_the_page_lists_every_code_once():
    assert sorted(listed((ROOT / "docs/codes.md").read_text("utf-8"))) == sorted(emitted("robust_tpu"))


def test_the_page_says_which_codes_can_be_silenced():
    can, _ = (ROOT / "docs/codes.md").read_text("utf-8").split("## Codes that cannot be silenced")
    assert set(listed(can)) == CODES >= emitted("robust_tpu/validate")

"""A program written against the release keeps working."""

import json
import re

import pytest

import robust_tpu
from tests.support.processes import ROOT

from . import interface

RELEASED = json.loads((ROOT / "tests/released/samples/interface.json").read_text("utf-8"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
# What the release took as **options.
OPTIONS = {"grace": [60.0], "report_every": [60.0], "model_dir": [None], "on_stall": [None]}


def accepts_the_calls_of(old, new):
    positional = [parameter for parameter in old if parameter[1] in POSITIONAL]
    keywords = {name: default for name, kind, default in old if kind == "KEYWORD_ONLY"}
    if ["options", "VAR_KEYWORD", "required"] in old:
        keywords.update(OPTIONS)
    rest = {name: default for name, kind, default in new[len(positional) :] if not kind.startswith("VAR_")}
    added = [default for name, default in rest.items() if name not in keywords]
    return new[: len(positional)] == positional and keywords.items() <= rest.items() and "required" not in added


@pytest.mark.stacks("current")
def test_every_released_call_is_accepted():
    now = interface.signatures(robust_tpu.__all__)
    assert set(RELEASED["names"]) <= set(robust_tpu.__all__)
    assert [name for name, old in RELEASED["signatures"].items() if not accepts_the_calls_of(old, now[name])] == []


@pytest.mark.parametrize(
    "changed", [lambda b, a=1, *, c=2: 0, lambda a, b=2, *, c=2: 0, lambda a, b=1: 0, lambda a, b=1, *, c=2, d: 0]
)
def test_a_breaking_change_of_a_signature_is_noticed(changed):
    old = interface.parameters(lambda a, b=1, *, c=2: 0)
    assert accepts_the_calls_of(old, interface.parameters(lambda a, b=1, e=0, *, c=2, d=3: 0))
    assert not accepts_the_calls_of(old, interface.parameters(changed))


def test_the_types_that_users_received_keep_their_import_paths():
    from robust_tpu.errors import MissingExtraError, Problem, StallError
    from robust_tpu.report import StallReport

    assert (Problem, StallReport, StallError) == (robust_tpu.Problem, robust_tpu.StallReport, robust_tpu.StallError)
    assert issubclass(MissingExtraError, ImportError)


def test_every_released_flag_keeps_its_form_and_default():
    now = interface.flags()
    assert {flag: now.get(flag) for flag in RELEASED["flags"]} == RELEASED["flags"]


def test_every_released_problem_code_is_still_raised():
    from tests.validate.test_codes import emitted

    assert set(RELEASED["problem codes"]) <= emitted("robust_tpu")


def test_every_released_cause_keeps_its_text_and_has_a_documented_code():
    from robust_tpu.base import causes

    known = [cause for cause in vars(causes).values() if isinstance(cause, causes.Cause)]
    manual = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    assert set(RELEASED["causes"]) <= {cause.text for cause in known}
    assert sorted(re.findall(r"^\| `([a-z-]+)` \|", manual, re.MULTILINE)) == sorted(cause.code for cause in known)

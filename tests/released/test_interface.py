"""A program written against a release keeps working."""

import re

import pytest

import robust_tpu
from tests.support.processes import ROOT

from . import interface
from .releases import RELEASES, SECOND

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
# What the first release took as **options.
OPTIONS = {"grace": [60.0], "report_every": [60.0], "model_dir": [None], "on_stall": [None]}


@pytest.fixture(params=RELEASES, ids=str)
def released(request):
    return request.param.json("interface.json")


def known_causes():
    from robust_tpu.base import causes

    return [cause for cause in vars(causes).values() if isinstance(cause, causes.Cause)]


def accepts_the_calls_of(old, new):
    positional = [parameter for parameter in old if parameter[1] in POSITIONAL]
    keywords = {name: default for name, kind, default in old if kind == "KEYWORD_ONLY"}
    if ["options", "VAR_KEYWORD", "required"] in old:
        keywords.update(OPTIONS)
    rest = {name: default for name, kind, default in new[len(positional) :] if not kind.startswith("VAR_")}
    added = [default for name, default in rest.items() if name not in keywords]
    return new[: len(positional)] == positional and keywords.items() <= rest.items() and "required" not in added


@pytest.mark.stacks("current")
def test_every_released_call_is_accepted(released):
    now = interface.signatures(robust_tpu.__all__)
    assert set(released["names"]) <= set(robust_tpu.__all__)
    assert [name for name, old in released["signatures"].items() if not accepts_the_calls_of(old, now[name])] == []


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


def test_every_released_flag_keeps_its_form_and_default(released):
    now = interface.flags()
    assert {flag: now.get(flag) for flag in released["flags"]} == released["flags"]


def test_every_released_problem_code_is_still_raised(released):
    from tests.validate.test_codes import emitted

    assert set(released["problem codes"]) <= emitted("robust_tpu")


def test_every_released_cause_keeps_its_text_and_has_a_documented_code(released):
    known = known_causes()
    manual = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    assert set(released["causes"]) <= {cause.text for cause in known}
    assert sorted(re.findall(r"^\| `([a-z-]+)` \|", manual, re.MULTILINE)) == sorted(cause.code for cause in known)


def test_every_released_code_of_a_cause_keeps_its_text():
    """The first release had no codes."""
    assert (
        SECOND.json("interface.json")["cause codes"].items() <= {one.code: one.text for one in known_causes()}.items()
    )

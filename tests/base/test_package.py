"""The package as a whole: its names, its imports and its docstring examples."""

import doctest
import importlib
import inspect
import pickle
import re

import pytest

import robust_tpu
from robust_tpu.errors import Problem
from robust_tpu.report import StallReport
from tests.support import processes

PACKAGE = processes.ROOT / "robust_tpu"
SOURCES = sorted(PACKAGE.rglob("*.py"))
PUBLIC = """
    ConfigError CorpusError PrepareError Problem ProgressEvent RequireDeviceHook RobustTPUError ShardedLMDataset
    ShardedRecordDataset StallCallback StallError StallHook StallReport Tokenizer UnicodeCharsVocabulary Vocabulary
    Watchdog beat check_dataset check_input_fn guard guard_all prepare_tfds validate_device_spec validate_mesh
    validate_tpu_config write_vocabulary
""".split()  # noqa: SIM905
WITHOUT_EXTRAS = """
import sys
for name in ("tensorflow", "tensorflow_datasets", "keras", "gcsfs", "seqio"):
    sys.modules[name] = None
import robust_tpu
"""


def module_name(path):
    return ".".join(path.relative_to(processes.ROOT).with_suffix("").parts)


def test_the_public_names_are_these():
    assert robust_tpu.__all__ == PUBLIC


@pytest.mark.stacks("current")
def test_every_public_name_loads_and_is_documented():
    manual = "".join(page.read_text("utf-8") for page in (processes.ROOT / "docs").glob("*.md"))
    for name in PUBLIC:
        assert getattr(robust_tpu, name).__doc__, name
        assert re.search(rf"\b{name}\b", manual), name


def test_what_needs_no_tensorflow_loads_none():
    script = """
import sys, robust_tpu
robust_tpu.Watchdog, robust_tpu.ShardedLMDataset, robust_tpu.Tokenizer, robust_tpu.validate_mesh, robust_tpu.guard_all()
print([name for name in sys.modules if name.startswith(("tensorflow", "keras"))])
"""
    assert processes.python("-c", script).stdout == "[]\n"


@pytest.mark.parametrize(
    ("use", "extra"),
    [
        ("robust_tpu.StallHook()", "tensorflow"),
        ("robust_tpu.StallCallback()", "tensorflow"),
        ("robust_tpu.check_input_fn(print, batch_size=1)", "tensorflow"),
        ("robust_tpu.prepare_tfds('mnist', offline=True)", "tfds"),
        ("from robust_tpu.adapters.t5.mixtures import mixture_sources; mixture_sources('any')", "t5"),
    ],
)
def test_a_feature_without_its_extra_says_what_to_install(use, extra):
    assert f'pip install ".[{extra}]"' in processes.python("-c", WITHOUT_EXTRAS + use).stderr


def test_help_works_without_the_extras():
    result = processes.python("-c", WITHOUT_EXTRAS + "help(robust_tpu)")
    assert "class Watchdog" in result.stdout, result.stderr


@pytest.mark.stacks("current")
def test_every_watchdog_spells_out_the_same_options():
    def options(name):
        return {key: value.default for key, value in inspect.signature(getattr(robust_tpu, name)).parameters.items()}

    assert options("Watchdog") == options("StallHook") == options("StallCallback")
    assert options("Watchdog").items() < options("guard_all").items()
    # An Estimator stops on NaN by itself.
    assert {**options("guard"), "stop_on_nan": False} == {"estimator": inspect.Parameter.empty, **options("guard_all")}


@pytest.mark.stacks("estimator")
@pytest.mark.parametrize("name", [module_name(path) for path in SOURCES if ">>>" in path.read_text("utf-8")])
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted
    assert not failed


@pytest.mark.parametrize(
    "error",
    [
        robust_tpu.ConfigError([Problem("bad-argument", "field", 1, "a rule", "A fix.")]),
        robust_tpu.StallError(StallReport("step", 2, 1, last_step=3)),
    ],
)
def test_errors_cross_process_boundaries_whole(error):
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_command_lists_its_subcommands():
    result = processes.cli("--help")
    assert result.returncode == 0
    assert all(name in result.stdout for name in ("prepare", "check", "corpus", "run"))


def test_the_manuals_links_lead_somewhere():
    for page in [
        processes.ROOT / "README.md",
        *processes.ROOT.glob("docs/*.md"),
        processes.ROOT / "examples/README.md",
    ]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_bytes().decode("latin-1").lower(), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], page

"""The package as a whole: its names, its imports and its docstring examples."""

import inspect
import pickle
import re

import pytest

import robust_tpu
from robust_tpu.errors import Problem
from robust_tpu.report import StallReport
from tests.support import processes

PUBLIC = """
    ConfigError CorpusError Mixture PrepareError Problem ProgressEvent RequireDeviceHook RobustTPUError ShardedLMDataset
    ShardedRecordDataset StallCallback StallError StallHook StallReport Tokenizer UnicodeCharsVocabulary Vocabulary
    Watchdog beat check_dataset check_input_fn check_step guard guard_all prepare_tfds should_save
    validate_device_spec validate_mesh validate_tpu_config write_vocabulary
""".split()  # noqa: SIM905
WITHOUT_EXTRAS = """
import sys
for name in ("tensorflow", "tensorflow_datasets", "keras", "gcsfs", "seqio"):
    sys.modules[name] = None
import robust_tpu
"""


def test_the_public_names_are_these():
    assert robust_tpu.__all__ == PUBLIC


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: robust_tpu\.(\w+)", (processes.ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == PUBLIC


def undocumented(thing):
    """The parameters and the result of a class or function that its docstring leaves out."""
    function = vars(thing).get("__init__", lambda: None) if inspect.isclass(thing) else thing
    signature = inspect.signature(function)
    wanted = [f"{name}:" for name in signature.parameters if name not in ("self", "cls")]
    if function is thing and signature.return_annotation != "None":
        wanted.append("Yields:" if hasattr(function, "__wrapped__") else "Returns:")
    return [part for part in wanted if not re.search(rf"^ *\**{part}", thing.__doc__ or "", re.MULTILINE)]


@pytest.mark.stacks("current")
@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_documents_its_arguments_result_errors_and_an_example(name):
    thing = getattr(robust_tpu, name)
    assert (undocumented(thing), ">>>" in thing.__doc__) == ([], True)
    assert "Raises:" in thing.__doc__ or "Attributes:" in thing.__doc__
    if inspect.isclass(thing) and not name.endswith(("Hook", "Callback")):  # Only a framework calls their methods.
        members = {key: getattr(thing, key) for key in vars(thing) if not key.startswith("_")}
        assert [key for key, member in members.items() if inspect.isroutine(member) and undocumented(member)] == []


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
    only_for_all = {"stop_on_nan": False, "substitute_versions": False}
    assert {**options("guard"), **only_for_all} == {"estimator": inspect.Parameter.empty, **options("guard_all")}


@pytest.mark.stacks("estimator")
def test_docstring_examples(tmp_path):
    result = processes.python("-m", "tests.base.doctests", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "error",
    [
        robust_tpu.ConfigError([Problem("bad-argument", "field", 1, "a rule", "A fix.")]),
        robust_tpu.StallError(StallReport("step", 2, 1, last_step=3)),
    ],
)
def test_errors_cross_process_boundaries_intact(error):
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_command_lists_its_subcommands():
    result = processes.cli("--help")
    assert result.returncode == 0
    assert all(name in result.stdout for name in ("prepare", "check", "corpus", "run"))


def test_the_manuals_links_lead_somewhere():
    for page in [
        processes.ROOT / "README.md",
        *processes.ROOT.glob("docs/**/*.md"),
        processes.ROOT / "examples/README.md",
    ]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_bytes().decode("latin-1").lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
            anchors += re.findall(r"^::: (\S+)", target.read_bytes().decode("latin-1"), re.MULTILINE)
            assert not anchor or anchor in anchors, page

"""`robust-tpu prepare`, the manual and the example."""

import json
import sys
import types

import pytest

from robust_tpu.base.meter import Meter
from robust_tpu.cli import main
from robust_tpu.prepare import tfds_paths
from robust_tpu.prepare.claims import Claim, Site
from robust_tpu.prepare.folders import CACHE
from tests.support.docs import run_page
from tests.support.processes import ROOT, python

from .builders import DATASET, Toy, downloading

pytestmark = pytest.mark.stacks("estimator", "current")


@pytest.fixture
def command(prepare, data_dir, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        code = main(["prepare", "--data-dir", str(data_dir), *words])
        return (code, *capsys.readouterr())

    return run


def test_a_plan_gates_on_readiness_and_builds_nothing(command, data_dir):
    code, out, _ = command("toy", "--plan")
    assert (code, data_dir.exists()) == (1, False)
    assert f"toy/1.0.0: missing\n  destination: {data_dir / DATASET}\n  download: unknown" in out
    assert command("toy")[:2] == (0, f"toy/1.0.0: ready in {data_dir / DATASET}\n")
    assert command("toy", "--plan")[0] == 0
    (data_dir / DATASET / "features.json").unlink()
    code, out, _ = command("toy", "--plan")
    assert (code, out.splitlines()[0]) == (1, "toy/1.0.0: damaged (features.json is missing)")


def test_a_dataset_in_another_format_is_not_called_ready_without_a_word_of_it(command, caplog):
    assert command("toy", "--file-format", "array_record")[0] == 0
    assert "stored as" not in caplog.text
    assert command("toy")[1].endswith(", stored as array_record\n")
    assert "is stored as array_record" in caplog.text
    assert command("toy", "--plan")[1].startswith("toy/1.0.0: ready, stored as array_record\n")
    assert (
        json.loads(command("toy", "--plan", "--progress", "json")[1].splitlines()[-1])["file_format"] == "array_record"
    )


def test_a_plan_shows_what_real_datasets_need(command, data_dir):
    code, out, _ = command("--plan", "--offline", "movie_rationales", "glue/cola:1.0.0", "wikipedia", "imagenet2012")
    assert code == 65
    assert "download: 3.7 MiB" in out
    assert "blocked: it cannot be generated: this TFDS generates version 2.0.0, not 1.0.0" in out
    assert "needs: Beam" in out
    assert f"needs: a manual download, into {data_dir}/downloads/manual" in out


def test_json_lines_are_all_that_stdout_gets(command):
    plan = json.loads(command("toy", "--plan", "--progress", "json")[1].splitlines()[-1])
    assert (plan["dataset"], plan["state"], plan["download_size"]) == (DATASET, "missing", None)
    events = [json.loads(line) for line in command("toy", "--progress", "json")[1].splitlines()]
    assert {"generate", "write", "publish", "verify"} <= {event["phase"] for event in events}


def test_one_failure_does_not_stop_the_others(command, data_dir):
    code, _, err = command("nonesuch", "toy")
    assert (code, (data_dir / DATASET).exists()) == (78, True)
    assert "ConfigError" in err


def test_modules_are_imported_from_the_current_folder(command, tmp_path, monkeypatch):
    (tmp_path / "my_data.py").write_text(f"from {Toy.__module__} import Toy\nclass MyData(Toy): pass")
    monkeypatch.chdir(tmp_path)
    assert command("my_data", "--module-import", "my_data")[0] == 0
    assert command("toy", "--module-import", "no_module")[0] == 78
    assert command()[0] == 78


def test_a_mixtures_datasets_go_to_the_data_dir_or_else_to_their_own(command, data_dir, tmp_path, monkeypatch):
    sources = types.SimpleNamespace(datasets=[("toy", str(tmp_path / "own"))], uninspectable=["lines"], files={})
    monkeypatch.setattr("robust_tpu.adapters.t5.mixtures.mixture_sources", lambda name, modules: sources)
    code, _, err = command("--mixture", "mix")
    assert (code, (data_dir / DATASET).exists(), (tmp_path / "own").exists()) == (0, True, False)
    assert "mix: cannot inspect lines" in err
    assert main(["prepare", "--mixture", "mix"]) == 0
    assert (tmp_path / "own" / DATASET).exists()


def test_the_manual_runs(prepare, data_dir):
    assert run_page("docs/prepare.md", {"DATA_DIR": data_dir})["builder"].info.splits["train"].num_examples == 100


@pytest.mark.stacks("estimator")
def test_the_example_shows_the_failures_and_their_cures():
    result = python(ROOT / "examples/wt5_silent_start.py")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_version_is_substituted_only_on_request_and_never_a_stored_one(command, data_dir):
    code, _, err = command("toy:0.9.0")
    assert (code, "--substitute-versions" in err) == (65, True)
    code, out, err = command("toy:0.9.0", "--substitute-versions")
    assert (code, out) == (0, f"toy/1.0.0: ready in {data_dir / DATASET}\n")
    assert "using version 1.0.0 instead of 0.9.0" in err
    (data_dir / "toy/0.9.0").mkdir()
    assert command("toy:0.9.0", "--substitute-versions", "--plan")[1].startswith("toy/0.9.0: ")


def test_a_data_dir_that_cannot_be_written_blocks_the_plan(command, data_dir):
    data_dir.symlink_to("/proc/sys")  # Not even root can make a folder there.
    code, out, _ = command("toy", "--plan")
    assert (code, "cannot be written" in out) == (65, True)


def test_scratch_is_shown_and_cleared_unless_in_use(command, prepare, origin, tmp_path):
    prepare(downloading(origin.serve("a.txt", b"a" * 2**20)), scratch_dir=tmp_path)
    folder, where = tmp_path / "tfds-scratch/toy", ("--scratch-dir", str(tmp_path))
    assert command("--show-scratch", *where)[:2] == (0, f"toy: 1.0 MiB in {folder} (unused)\n")
    assert command("other", "--clear-scratch", *where)[:2] == (0, "")
    with Claim(Site(tfds_paths.path(folder), CACHE), Meter()):
        assert command("--clear-scratch", *where)[:2] == (1, f"toy: 1.0 MiB in {folder} (in use)\n")
    assert (command("toy", "--clear-scratch", *where)[0], folder.exists()) == (0, False)
    assert command("toy", "--plan")[0] == 0

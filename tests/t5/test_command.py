"""The real t5_mesh_transformer under `robust-tpu run`."""

import json
import socket
import sys
from pathlib import Path

import pytest

from tests.support import processes

pytestmark = pytest.mark.stacks("estimator")


def t5(tmp_path, *flags, run_flags=(), **bindings):
    return processes.cli(
        *("run", "--model-dir", tmp_path / "model", "--max-restarts", 0, *run_flags, "--"),
        Path(sys.executable).with_name("t5_mesh_transformer"),
        f"--model_dir={tmp_path / 'model'}",
        f"--t5_tfds_data_dir={tmp_path / 'data'}",
        "--module_import=tests.t5.tasks",
        f"--gin_file={processes.ROOT / 'examples/tiny_t5.gin'}",
        *(f"--gin_param={name}={value!r}" for name, value in bindings.items()),
        *flags,
        timeout=280,
    )


@pytest.mark.long
def test_t5_trains_on_a_dataset_that_it_prepares_for_longer_than_its_startup_timeout(tmp_path):
    result = t5(tmp_path, run_flags=("--startup-timeout", 30, "--substitute-versions"), MIXTURE_NAME="slow_to_prepare")
    assert result.returncode == 0, result.stderr
    assert "using version 1.0.0 instead of 0.1.0" in result.stderr
    assert "slow_words: generate" in result.stderr
    assert (tmp_path / "model/model.ckpt-20.index").exists()


def test_a_mixture_is_prepared_ahead_and_a_task_whose_input_stops_exits_75(tmp_path):
    prepare = ("prepare", "--mixture", "outer", "--module-import", "tests.t5.tasks", "--data-dir", tmp_path / "data")
    prepared = processes.cli(*prepare)
    assert prepared.returncode == 0, prepared.stderr
    assert prepared.stdout.count("reversed_words/1.0.0: ready") == 1
    assert " examples in " in prepared.stderr
    assert "cannot inspect the FunctionDataSource of task 'from_a_function'" in prepared.stderr

    result = t5(tmp_path, run_flags=("--step-timeout", 3), MIXTURE_NAME="input_stops")
    assert result.returncode == 75, result.stderr
    assert " examples in " not in result.stderr
    (path,) = (tmp_path / "model").glob("stall-*.json")
    report = json.loads(path.read_text())
    assert (report["cause"], report["last_step"]) == ("waiting for input", 10)


def test_a_plan_checks_files_and_vocabularies_and_substitutes_the_versions_of_glue(tmp_path):
    mixtures = [f"--mixture={name}" for name in ("lacks_a_split", "lacks_a_vocabulary", "glue_v002_proportional")]
    result = processes.cli(
        *("prepare", "--plan", "--offline", "--substitute-versions", "--data-dir", tmp_path, *mixtures),
        *("--module-import=tests.t5.tasks", "--module-import=t5.data.mixtures"),
    )
    assert result.returncode == 65, result.stderr
    assert [line.strip() for line in result.stdout.splitlines() if "blocked:" in line] == [
        "blocked: no file matches /no/such/test-*.tsv, the test split of task 'lacks_a_split'",
        "blocked: no file matches /no/such/spm.model, the vocabulary for 'targets' of task 'lacks_a_vocabulary'",
    ]
    assert "glue/cola/2.0.0: missing" in result.stdout
    assert "substitution: using version 2.0.0 instead of 1.0.0" in result.stdout


def test_the_wt5_settings_exit_78_before_the_tpu_is_contacted(tmp_path):
    with socket.socket() as tpu:
        tpu.bind(("127.0.0.1", 0))
        tpu.listen()
        result = t5(
            tmp_path,
            f"--tpu=grpc://127.0.0.1:{tpu.getsockname()[1]}",
            "--gin_param=utils.run.mesh_shape=@utils.tpu_mesh_shape()",
            "--gin_param=utils.tpu_mesh_shape.tpu_topology='2x4'",
            run_flags=("--tpu-type", "v3-8"),
        )
        tpu.setblocking(False)
        with pytest.raises(BlockingIOError):
            tpu.accept()
    assert result.returncode == 78, result.stderr
    assert "topology='2x4'" in result.stderr
    assert "[indivisible-batch]" in result.stderr

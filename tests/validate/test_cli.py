import json
import shlex

import pytest

from robust_tpu.cli import main
from tests.support import docs, processes

REMOTE = "--tpu-type v3-8 --master grpc://tpu.invalid:8470"


def check(capsys, flags):
    status = main(["check", "--json", *shlex.split(flags)])
    result = json.loads(capsys.readouterr().out)
    assert (result["version"], status) == (1, 0 if result["ok"] else 78)
    return [problem["code"] + "?" * (problem["severity"] == "warning") for problem in result["problems"]]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tpu-type v3-8 --batch-size 128", []),
        ("--batch-size 128", ["not-checked?"]),
        ("--tpu-type v2-8 --batch-size 6 --num-shards 6", ["wrong-num-shards", "indivisible-batch"]),
        ("--tpu-type v2-8 --batch-size 6 --input-mode broadcast", []),
        ("--tpu-type v2-8 --batch-size 6 --ignore indivisible-batch", []),
        ("--tpu-type v2-8 --batch-size 6 --predict-batch-size 8 --mode predict", []),
        ("--tpu-type v2-8 --batch-size 0", ["bad-setting"]),
        ("--tpu-type v3-32 --batch-size 32 --eval-batch-size 32", ["multi-host-mode"]),
        ("--tpu-type v3-32 --batch-size 32 --eval-batch-size 32 --sliced-eval", []),
        ("--tpu-type v3-32 --batch-size 32 --eval-batch-size 32 --input-mode PER_HOST_V2", []),
        (
            "--tpu-type v3-32 --batch-size 32 --eval-batch-size 32 --input-mode PER_HOST_V2 --tf-version 1.15",
            ["multi-host-mode"],
        ),
        ("--tpu-type v3-8 --tpu-job-name 'my tpu job '", ["bad-job-name"]),
        (f"{REMOTE} --tpu-job-name trainer --cluster worker=1", ["unknown-job"]),
        ("--tpu-type v3-8 --tpu-job-name trainer --cluster worker=1", ["unknown-job"]),
        ("--tpu-type v3-32 --cluster worker=1", ["cluster-size"]),
        (f"{REMOTE} --model-dir /data/out --path /data/ckpt --path gs://abc/a", ["local-path", "local-path"]),
        ("--tpu-type v3-8 --tpu-name my-tpu --model-dir /data/out", ["local-path"]),
        ("--tpu-type v3-8 --tpu-vm --master '' --model-dir /data/out", []),
        ("--tpu-type v3-8 --master ''", ["no-tpu"]),
        (f"{REMOTE} --mode eval --evaluation-master local", ["bad-master"]),
        ("--tpu-type v3-8 --tpu-name 'a b' --zone us --project P", ["bad-tpu-name"] * 3),
        ("--tpu-type v3-8 --tf-version 2.3.0 --runtime-version 2.2", ["version-skew?"]),
        ("--tpu-type v3-8 --iterations-per-loop 200 --save-checkpoints-steps 500", ["checkpoint-interval?"]),
        ("--tpu-type v3-8 --save-checkpoints-steps -1", ["bad-setting"]),
        (
            "--tpu-type v3-8 --input-mode PER_HOST_V2 --num-cores-per-replica 2 --input-partition-dims [[1,3],null]",
            ["partition-dims"],
        ),
        ("--tpu-type v3-8 --topology 2x4 --batch-size 8", ["mesh-size", "indivisible-batch"]),
        ("--tpu-type v3-8 --model-parallelism 2 --batch-size 4", []),
        ("--topology v3-8 --batch-size 8 --model-dir gs://abc", []),
        ("--tpu-type v3-8 --mesh-shape model:8 --layout heads:model --dimension heads=12", ["indivisible-dimension"]),
        ("--tpu-type v3-8 --tokens-per-batch 2048 --sequence-length 512", ["indivisible-batch"]),
        ("--tpu-type v6e-8 --topology 2x4 --logical-cores-per-chip 1 --ensemble-parallelism 2", []),
        ("--tpu-type v6e-8 --mesh-shape data:2,model:4 --batch-size 3", ["indivisible-batch"]),
        ("--tpu-type tpu7x-16 --mesh-shape data:-1,model:4 --batch-size 4 --tpu-name a --model-dir /out", []),
        (
            "--tpu-type v5p-16 --framework keras --batch-size 4 --model-dir gs://a",
            ["indivisible-batch", "bad-storage-path"],
        ),
        ("--tpu-type v6e-8 --mesh-shape fsdp:8 --dcn-mesh-shape data:2 --num-slices 3", ["mesh-size"]),
        ("--tpu-type v3-8 --mesh-shape data:8 --num-shards 6", ["wrong-num-shards"]),
        ("--device /cpu:0 --device /job:a-b", ["bad-device-spec"]),
        ("--tokens-per-batch 2048 --batch-size 8", ["bad-argument"]),
        ("--tpu-type v3-8 --ignore nothing", ["bad-argument"]),
        ("--topology v3-8 --eval-batch-size 6", ["bad-argument"]),
        ("", ["bad-argument"]),
    ],
)
def test_flags(capsys, flags, expected):
    assert check(capsys, flags) == expected


@pytest.mark.parametrize("flags", ["--cluster worker", "--dimension heads=0", "--input-partition-dims [None]"])
def test_a_flag_that_cannot_be_read_is_named(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *flags.split()])
    assert f"argument {flags.split()[0]}" in capsys.readouterr().err


def test_the_command_exits_78_and_imports_nothing_heavy():
    flags = ["--tpu-type", "v3-8", "--topology", "2x4", "--batch-size", "8"]
    result = processes.python("-X", "importtime", "-m", "robust_tpu", "check", *flags)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (78, "2 errors, 0 warnings")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "robust_tpu.validate.mesh" in imported
    assert not imported & {"tensorflow", "mesh_tensorflow", "numpy", "socket"}


def test_the_manual_shows_the_real_output(capsys):
    sessions = docs.code_blocks("docs/validate.md", "console")
    assert sessions
    for session in sessions:
        command, _, output = session.partition("\n")
        main(shlex.split(command)[2:])
        assert capsys.readouterr().out == output

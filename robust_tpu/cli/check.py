"""`robust-tpu check`: the config and mesh checks from flags. Only `--records` needs TensorFlow."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
from typing import Any

from ..base import arguments
from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, ConfigError, Problem
from ..validate import hardware, named_mesh
from ..validate.config import config_problems
from ..validate.devices import validate_device_spec
from ..validate.mesh import mesh_problems
from ..validate.problems import has_error, remaining, silenced_codes
from ..validate.settings import BROADCAST, INPUT_MODES, MODES, PER_HOST_V1, SLICED, MeshSettings, TpuSettings

FORMAT_VERSION = 1

# Flags that are the fields of the same name.
_ESTIMATOR_FLAGS = (
    *("master", "evaluation_master", "tpu_job_name", "num_shards", "num_cores_per_replica", "input_partition_dims"),
    *("iterations_per_loop", "save_checkpoints_steps", "tf_version", "runtime_version"),
)
_CONFIG_FLAGS = ("tpu_type", "tpu_name", "zone", "project", "model_dir", *_ESTIMATOR_FLAGS)
_MESH_FLAGS = (
    *("mesh_shape", "topology", "model_parallelism", "ensemble_parallelism", "layout"),
    *("outer_batch_size", "sequence_length", "framework", "num_slices", "dcn_mesh_shape"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ignore", action="append", default=[], metavar="CODE", help="silence a problem; repeatable")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")

    add = parser.add_argument_group("the TPU").add_argument
    add("--tpu-type", metavar="TYPE", help="such as v3-8")
    add("--tpu-vm", action="store_true", help="the job runs on a TPU VM (default: if this machine is one)")
    add("--tpu-name", metavar="NAME", help="what TPUClusterResolver is given")
    add("--zone", help="likewise")
    add("--project", help="likewise")
    add("--master", metavar="ADDRESS", help="grpc://HOST:PORT, or '' for none")
    add("--evaluation-master", metavar="ADDRESS", help="default: --master")
    add("--cluster", action="append", type=_size, metavar="JOB=HOSTS", help="a job of the cluster; repeatable")
    add("--tpu-job-name", metavar="JOB", help="the job that holds the TPUs")
    add("--tf-version", metavar="VERSION", help="of the client (default: a TensorFlow 2)")
    add("--runtime-version", metavar="VERSION", help="of TensorFlow on the TPU")
    add("--device", action="append", metavar="SPEC", help="a name for tf.device; repeatable")

    add = parser.add_argument_group("TPUEstimator").add_argument
    add("--mode", action="append", choices=MODES, help="what will run; repeatable (default: each with a batch size)")
    add("--batch-size", "--train-batch-size", type=int, metavar="N", help="the global batch, for training or a mesh")
    add("--eval-batch-size", type=int, metavar="N", help="the global batch for evaluation")
    add("--predict-batch-size", type=int, metavar="N", help="the global batch for prediction")
    add("--num-shards", type=int, metavar="N", help="the number of replicas")
    add("--num-cores-per-replica", type=int, metavar="N", help="for model parallelism")
    add("--input-mode", type=str.upper, choices=INPUT_MODES, help="default: PER_HOST_V1, or BROADCAST for a mesh")
    add("--sliced-eval", action="store_true", help="eval_training_input_configuration is SLICED")
    add("--input-partition-dims", type=_json, metavar="JSON", help="such as '[[1, 2, 1, 1], null]'")
    add("--iterations-per-loop", metavar="N", help="steps, or a time such as 60s")
    add("--save-checkpoints-steps", type=int, metavar="N", help="steps between checkpoints")
    add("--model-dir", metavar="DIR", help="where checkpoints go")
    add("--path", action="append", metavar="PATH", help="an input or checkpoint that the TPU opens; repeatable")

    add = parser.add_argument_group("a mesh of JAX, Keras or Mesh TensorFlow").add_argument
    add("--framework", choices=("jax", "keras", "mtf"), help="default: mtf, unless the mesh or layout shows another")
    add("--mesh-shape", metavar="MESH", help="such as data:-1,model:2")
    add("--layout", metavar="RULES", help="the axes that split each dimension, such as batch:data+fsdp,heads:model")
    add("--dimension", action="append", type=_size, metavar="NAME=SIZE", help="such as heads=12; repeatable")
    add("--tokens-per-batch", type=int, metavar="N", help="in place of --batch-size")
    add("--sequence-length", type=int, metavar="N", help="the longest, for --tokens-per-batch")
    add("--num-slices", type=int, metavar="N", help="TPUs of this type, in multislice")
    add("--dcn-mesh-shape", metavar="MESH", help="the axes' sizes across slices; --mesh-shape is then within one")

    add = parser.add_argument_group("Mesh TensorFlow only").add_argument
    add("--topology", "--tpu-topology", help="such as 2x2 or v3-8, from which to derive the mesh (default: --tpu-type)")
    add("--model-parallelism", type=_json, metavar="N", help="cores for each replica, or a tiling as JSON")
    add("--ensemble-parallelism", type=int, metavar="N", help="models in the ensemble")
    add("--logical-cores-per-chip", type=int, default=2, metavar="N", help="Mesh TensorFlow's flag (default: 2)")
    add("--outer-batch-size", type=int, metavar="N", help="the size of the outer_batch dimension")

    add = parser.add_argument_group("TFRecord files").add_argument
    add("--records", action="append", nargs="+", metavar="GLOB", help="read every record, and show the first")
    add("--index-dir", metavar="DIR", help="keep the scan's results there, for ShardedRecordDataset's index_dir")
    add("--progress", default="auto", metavar="STYLE", help="auto (the default), bars, lines, json or none")


def run(args: argparse.Namespace) -> int:
    try:
        problems = _problems(args)
    except ConfigError as refusal:
        problems = refusal.problems
    code, extra = EXIT_BAD_CONFIG if has_error(problems) else 0, {}
    if args.records:
        from . import check_records

        faults, extra["records"] = check_records.scan(args)
        problems += remaining(faults, frozenset(args.ignore))
        for line in () if args.json else check_records.lines(extra["records"]):
            print(line)
    _show(problems, extra, args.json)
    return code or (EXIT_BAD_DATA if has_error(problems) else 0)


def _show(problems: list[Problem], extra: dict[str, Any], as_json: bool) -> None:
    if as_json:
        listed = [dataclasses.asdict(problem) for problem in problems]
        result = {"version": FORMAT_VERSION, "ok": not has_error(problems), "problems": listed, **extra}
        print(json.dumps(result, indent=2))
        return
    for problem in problems:
        print(f"{problem.severity}: {problem}")
    errors = sum(problem.severity == "error" for problem in problems)
    print(f"{_count(errors, 'error')}, {_count(len(problems) - errors, 'warning')}")


def _problems(args: argparse.Namespace) -> list[Problem]:
    silenced = silenced_codes(args.ignore)
    is_mesh = bool(_given(args, *_MESH_FLAGS, "tokens_per_batch", "dimension"))
    sizes = _given(args, "batch_size", "eval_batch_size", "predict_batch_size")
    is_config = bool(sizes or _given(args, *_CONFIG_FLAGS, "cluster", "path", "input_mode"))
    if not (is_mesh or is_config or args.device or args.records):
        arguments.refuse(
            "flags", [], "there is nothing to check", "For example, pass --tpu-type v3-8 --batch-size 128."
        )
    problems = [problem for spec in args.device or () for problem in _device_problems(spec)]
    if is_mesh:
        problems += mesh_problems(_mesh_settings(args))
    if is_config:
        found = config_problems(_settings(args, is_mesh), args.mode or [], silenced)
        # For a mesh, the mesh checks say what a missing type leaves out.
        problems += [p for p in found if not (is_mesh and (p.code, p.field) == ("not-checked", "tpu_type"))]
    return remaining(problems, silenced)


def _settings(args: argparse.Namespace, is_mesh: bool) -> TpuSettings:
    sizes = zip(MODES, (args.batch_size, args.eval_batch_size, args.predict_batch_size))
    default_input = BROADCAST if is_mesh else PER_HOST_V1
    is_estimator = not is_mesh or named_mesh.framework_of(_mesh_settings(args)) == "mtf"
    return TpuSettings(
        **_given(args, *_CONFIG_FLAGS),
        use_tpu=True if is_estimator or _given(args, *_ESTIMATOR_FLAGS, "cluster", "input_mode") else None,
        tpu_vm=args.tpu_vm or hardware.on_tpu_vm(),
        cluster=dict(args.cluster or ()),
        batch_sizes={} if is_mesh else {mode: size for mode, size in sizes if size is not None},
        per_host_input_for_training=INPUT_MODES.get(args.input_mode, default_input),
        eval_training_input_configuration=SLICED if args.sliced_eval else PER_HOST_V1,
        save_checkpoints_secs=None if args.save_checkpoints_steps is not None else 600,
        paths={"path": args.path},
        environ=os.environ,
    )


def _mesh_settings(args: argparse.Namespace) -> MeshSettings:
    sizes = _given(args, "batch_size", "tokens_per_batch", "eval_batch_size", "predict_batch_size")
    if set(sizes) not in (set(), {"batch_size"}, {"tokens_per_batch"}):
        rule = "a mesh has one batch size for all modes"
        arguments.refuse("batch sizes", sizes, rule, "Pass either --batch-size or --tokens-per-batch.")
    batch = args.batch_size if args.tokens_per_batch is None else ("tokens_per_batch", args.tokens_per_batch)
    return arguments.collect(
        MeshSettings, {**vars(args), "batch_size": batch, "dimensions": dict(args.dimension or ())}
    )


def _device_problems(spec: str) -> list[Problem]:
    try:
        validate_device_spec(spec)
    except ConfigError as refusal:
        return refusal.problems
    return []


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _size(text: str) -> tuple[str, int]:
    name, _, size = text.partition("=")
    if not (name and size.isdecimal() and int(size)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name, '=' and an integer above 0")
    return name, int(size)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON ({error}); write null for None") from None


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

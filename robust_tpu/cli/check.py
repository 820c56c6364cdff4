"""`robust-tpu check`: the config and mesh checks from flags. Only `--records` needs TensorFlow."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
from typing import Any, NamedTuple

from ..base import arguments
from ..base.failures import is_transient, printable
from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, ConfigError, CorpusError, Problem
from ..validate import hardware, named_mesh
from ..validate.config import config_problems
from ..validate.devices import validate_device_spec
from ..validate.mesh import mesh_problems
from ..validate.problems import has_error, remaining, silenced_codes
from ..validate.settings import BROADCAST, INPUT_MODES, MODES, PER_HOST_V1, SLICED, MeshSettings, TpuSettings

FORMAT_VERSION = 1
_DEFAULT_SAVE_SECONDS = 600  # As in an Estimator's RunConfig.

# Each of these flags sets the field of the same name in TpuSettings or MeshSettings.
_ESTIMATOR_FLAGS = (
    "master",
    "evaluation_master",
    "tpu_job_name",
    "num_shards",
    "num_cores_per_replica",
    "input_partition_dims",
    "iterations_per_loop",
    "save_checkpoints_steps",
    "tf_version",
    "runtime_version",
)
_CONFIG_FLAGS = ("tpu_type", "tpu_name", "zone", "project", "model_dir", *_ESTIMATOR_FLAGS)
_MESH_FLAGS = (
    "mesh_shape",
    "topology",
    "model_parallelism",
    "ensemble_parallelism",
    "layout",
    "outer_batch_size",
    "sequence_length",
    "framework",
    "num_slices",
    "dcn_mesh_shape",
)
_BATCH_SIZE_FLAGS = ("batch_size", "eval_batch_size", "predict_batch_size")  # In the order of MODES.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ignore", action="append", default=[], metavar="CODE", help="silence a problem; repeatable")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    _add_tpu_flags(parser)
    _add_estimator_flags(parser)
    _add_mesh_flags(parser)
    _add_mesh_tensorflow_flags(parser)
    _add_records_flags(parser)


def _add_tpu_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the TPU").add_argument
    add("--tpu-type", metavar="TYPE", help="such as v3-8")
    add("--tpu-vm", action="store_true", help="the job runs on a TPU VM (default: if this machine is one)")
    add("--tpu-name", metavar="NAME", help="what TPUClusterResolver is given")
    add("--zone", help="likewise")
    add("--project", help="likewise")
    add("--master", metavar="ADDRESS", help="grpc://HOST:PORT, or '' for none")
    add("--evaluation-master", metavar="ADDRESS", help="default: --master")
    add(
        "--cluster",
        action="append",
        type=_parse_named_size,
        metavar="JOB=HOSTS",
        help="a job of the cluster; repeatable",
    )
    add("--tpu-job-name", metavar="JOB", help="the job that holds the TPUs")
    add("--tf-version", metavar="VERSION", help="of the client (default: a TensorFlow 2)")
    add("--runtime-version", metavar="VERSION", help="of TensorFlow on the TPU")
    add("--device", action="append", metavar="SPEC", help="a name for tf.device; repeatable")


def _add_estimator_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("TPUEstimator").add_argument
    add("--mode", action="append", choices=MODES, help="what will run; repeatable (default: each with a batch size)")
    add("--batch-size", "--train-batch-size", type=int, metavar="N", help="the global batch, for training or a mesh")
    add("--eval-batch-size", type=int, metavar="N", help="the global batch for evaluation")
    add("--predict-batch-size", type=int, metavar="N", help="the global batch for prediction")
    add("--num-shards", type=int, metavar="N", help="the number of replicas")
    add("--num-cores-per-replica", type=int, metavar="N", help="for model parallelism")
    add("--input-mode", type=str.upper, choices=INPUT_MODES, help="default: PER_HOST_V1, or BROADCAST for a mesh")
    add("--sliced-eval", action="store_true", help="eval_training_input_configuration is SLICED")
    add("--input-partition-dims", type=_parse_json, metavar="JSON", help="such as '[[1, 2, 1, 1], null]'")
    add("--iterations-per-loop", metavar="N", help="steps, or a time such as 60s")
    add("--save-checkpoints-steps", type=int, metavar="N", help="steps between checkpoints")
    add("--model-dir", metavar="DIR", help="where checkpoints go")
    add("--path", action="append", metavar="PATH", help="an input or checkpoint that the TPU opens; repeatable")


def _add_mesh_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a mesh of JAX, Keras or Mesh TensorFlow").add_argument
    add("--framework", choices=("jax", "keras", "mtf"), help="default: mtf, unless the mesh or layout shows another")
    add("--mesh-shape", metavar="MESH", help="such as data:-1,model:2")
    add("--layout", metavar="RULES", help="the axes that split each dimension, such as batch:data+fsdp,heads:model")
    add(
        "--dimension", action="append", type=_parse_named_size, metavar="NAME=SIZE", help="such as heads=12; repeatable"
    )
    add("--tokens-per-batch", type=int, metavar="N", help="in place of --batch-size")
    add("--sequence-length", type=int, metavar="N", help="the longest, for --tokens-per-batch")
    add("--num-slices", type=int, metavar="N", help="TPUs of this type, in multislice")
    add("--dcn-mesh-shape", metavar="MESH", help="the axes' sizes across slices; --mesh-shape is then within one")


def _add_mesh_tensorflow_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Mesh TensorFlow only").add_argument
    add("--topology", "--tpu-topology", help="such as 2x2 or v3-8, from which to derive the mesh (default: --tpu-type)")
    add("--model-parallelism", type=_parse_json, metavar="N", help="cores for each replica, or a tiling as JSON")
    add("--ensemble-parallelism", type=int, metavar="N", help="models in the ensemble")
    add("--logical-cores-per-chip", type=int, default=2, metavar="N", help="Mesh TensorFlow's flag (default: 2)")
    add("--outer-batch-size", type=int, metavar="N", help="the size of the outer_batch dimension")


def _add_records_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("TFRecord files").add_argument
    add("--records", action="append", nargs="+", metavar="GLOB", help="read every record, and show the first")
    add("--index-dir", metavar="DIR", help="keep the scan's results there, for ShardedRecordDataset's index_dir")
    add("--progress", default="auto", metavar="STYLE", help="auto (the default), bars, lines, json or none")


def _parse_named_size(text: str) -> tuple[str, int]:
    name, _, size = text.partition("=")
    if not name or not size.isdecimal() or int(size) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name, '=' and an integer above 0")
    return name, int(size)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON ({error}); write null for None") from None


def run(args: argparse.Namespace) -> int:
    try:
        settings_problems = _check_settings(args)
    except ConfigError as refusal:
        settings_problems = refusal.problems

    problems = list(settings_problems)
    records_summary = None
    if args.records:
        scan = _scan_records(args)
        problems += remaining(scan.problems, frozenset(args.ignore))
        records_summary = scan.summary

    if args.json:
        _print_json(problems, records_summary)
    else:
        _print_text(problems, records_summary)

    if has_error(settings_problems):
        return EXIT_BAD_CONFIG
    if has_error(problems):
        return EXIT_BAD_DATA
    return 0


# Settings


def _check_settings(args: argparse.Namespace) -> list[Problem]:
    silenced = silenced_codes(args.ignore)
    has_mesh = bool(_given(args, *_MESH_FLAGS, "tokens_per_batch", "dimension"))
    has_config = bool(_given(args, *_BATCH_SIZE_FLAGS, *_CONFIG_FLAGS, "cluster", "path", "input_mode"))
    if not (has_mesh or has_config or args.device or args.records):
        fix = "For example, pass --tpu-type v3-8 --batch-size 128."
        arguments.refuse("flags", [], "there is nothing to check", fix)

    problems = []
    for spec in args.device or ():
        problems += _device_problems(spec)
    if has_mesh:
        problems += mesh_problems(_mesh_settings(args))
    if has_config:
        for problem in config_problems(_tpu_settings(args, has_mesh), args.mode or [], silenced):
            is_about_missing_type = problem.code == "not-checked" and problem.field == "tpu_type"
            if has_mesh and is_about_missing_type:  # The mesh checks say what a missing type leaves out.
                continue
            problems.append(problem)
    return remaining(problems, silenced)


def _tpu_settings(args: argparse.Namespace, has_mesh: bool) -> TpuSettings:
    use_tpu = True if _describes_estimator(args, has_mesh) else None
    batch_sizes = {} if has_mesh else _batch_sizes_by_mode(args)
    default_input_mode = BROADCAST if has_mesh else PER_HOST_V1
    eval_input_mode = SLICED if args.sliced_eval else PER_HOST_V1
    save_seconds = _DEFAULT_SAVE_SECONDS if args.save_checkpoints_steps is None else None
    return TpuSettings(
        **_given(args, *_CONFIG_FLAGS),
        use_tpu=use_tpu,
        tpu_vm=args.tpu_vm or hardware.on_tpu_vm(),
        cluster=dict(args.cluster or ()),
        batch_sizes=batch_sizes,
        per_host_input_for_training=INPUT_MODES.get(args.input_mode, default_input_mode),
        eval_training_input_configuration=eval_input_mode,
        save_checkpoints_secs=save_seconds,
        paths={"path": args.path},
        environ=os.environ,
    )


def _describes_estimator(args: argparse.Namespace, has_mesh: bool) -> bool:
    """Whether the job runs in a TPUEstimator, as Mesh TensorFlow does. A mesh of JAX or Keras does not."""
    if not has_mesh or named_mesh.framework_of(_mesh_settings(args)) == "mtf":
        return True
    return bool(_given(args, *_ESTIMATOR_FLAGS, "cluster", "input_mode"))


def _batch_sizes_by_mode(args: argparse.Namespace) -> dict[str, int]:
    sizes = [getattr(args, flag) for flag in _BATCH_SIZE_FLAGS]
    return {mode: size for mode, size in zip(MODES, sizes) if size is not None}


def _mesh_settings(args: argparse.Namespace) -> MeshSettings:
    sizes = _given(args, "batch_size", "tokens_per_batch", "eval_batch_size", "predict_batch_size")
    if len(sizes) > 1 or "eval_batch_size" in sizes or "predict_batch_size" in sizes:
        rule = "a mesh has one batch size for all modes"
        arguments.refuse("batch sizes", sizes, rule, "Pass either --batch-size or --tokens-per-batch.")
    values = {**vars(args), "dimensions": dict(args.dimension or ())}
    if args.tokens_per_batch is not None:
        values["batch_size"] = ("tokens_per_batch", args.tokens_per_batch)  # As Mesh TensorFlow writes it.
    return arguments.collect(MeshSettings, values)


def _device_problems(spec: str) -> list[Problem]:
    try:
        validate_device_spec(spec)
    except ConfigError as refusal:
        return refusal.problems
    return []


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The values of those of the named flags that the user passed."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


# --records. Its modules are imported late, so that the other checks start quickly.


class _RecordsScan(NamedTuple):
    problems: list[Problem]
    summary: dict[str, Any]  # The object "records" of the JSON output.


def _scan_records(args: argparse.Namespace) -> _RecordsScan:
    """Scan the files as ShardedRecordDataset does, and look at the first record."""
    from ..data.records import shards

    patterns = []
    for patterns_of_flag in args.records:
        patterns += patterns_of_flag
    try:
        found = shards.find(patterns, args.index_dir)
    except CorpusError as error:
        if is_transient(error):
            raise
        rule, _, fix = str(error).partition(". ")
        return _RecordsScan([Problem("no-files", "records", patterns[0], rule, fix)], summary={})

    scanned = shards.scan(found, args.index_dir, args.progress)
    if scanned.unsaved and args.index_dir:
        arguments.refuse("--index-dir", args.index_dir, scanned.unsaved[0], "Name a folder that you can write to.")
    summary: dict[str, Any] = {
        "files": len(scanned.shards),
        "bad_files": len(scanned.faults),
        "records": sum(shard.records for shard in scanned.shards),
        "compression": sorted({shard.compression or "none" for shard in scanned.shards}),
    }
    if scanned.shards:
        first = scanned.shards[0]
        summary["first_record"] = _describe_first_record(first.path, first.compression)
    problems = [fault.problem for fault in scanned.faults]
    return _RecordsScan(problems + scanned.doubts, summary)


def _describe_first_record(path: str, compression_type: str) -> dict[str, Any]:
    from ..data.records import examples
    from ..datafiles import tfrecord

    record = next(tfrecord.read(path, compression_type))
    features = [feature._asdict() for feature in examples.features(record) or ()]
    return {"file": path, "bytes": len(record), "features": features}


# Output


def _print_json(problems: list[Problem], records_summary: dict[str, Any] | None) -> None:
    result = {
        "version": FORMAT_VERSION,
        "ok": not has_error(problems),
        "problems": [dataclasses.asdict(problem) for problem in problems],
    }
    if records_summary is not None:
        result["records"] = records_summary
    print(json.dumps(result, indent=2))


def _print_text(problems: list[Problem], records_summary: dict[str, Any] | None) -> None:
    if records_summary and "first_record" in records_summary:
        _print_records(records_summary)
    for problem in problems:
        print(f"{problem.severity}: {problem}")
    errors = sum(problem.severity == "error" for problem in problems)
    warnings = len(problems) - errors
    print(f"{_plural(errors, 'error')}, {_plural(warnings, 'warning')}")


def _print_records(summary: dict[str, Any]) -> None:
    compression = ", ".join(summary["compression"])
    print(f"{summary['records']:,} records in {summary['files']:,} files; compression: {compression}")
    first = summary["first_record"]
    print(printable(f"The first record of {first['file']} has {first['bytes']:,} bytes:"))
    if not first["features"]:
        print("  It is not a tf.train.Example, or has no features.")
        return
    width = max(len(printable(feature["name"])) for feature in first["features"])
    for feature in first["features"]:
        line = f"  {printable(feature['name']):<{width}}  {feature['type']:<5}  length {feature['length']:,}"
        if feature["size"] is not None:
            line += f", {feature['size']:,} bytes"
        print(line)


def _plural(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}s"

"""A TPU set-up as plain values, so that the rules need no TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple

from ..base import arguments

MODES = ("train", "eval", "predict")

# The constants of TensorFlow's InputPipelineConfig.
PER_SHARD_V1 = 1
PER_HOST_V1 = 2
PER_HOST_V2 = 3
BROADCAST = 4
SLICED = 5

INPUT_MODES = {  # Those that `per_host_input_for_training` can have.
    "PER_SHARD_V1": PER_SHARD_V1,
    "PER_HOST_V1": PER_HOST_V1,
    "PER_HOST_V2": PER_HOST_V2,
    "BROADCAST": BROADCAST,
}


class _Unknown:
    def __repr__(self) -> str:
        return "<not given>"


UNKNOWN: Any = _Unknown()  # For settings where None has a meaning of its own.


def is_given(value: Any) -> bool:
    return value is not None and value is not UNKNOWN


def mode_name(mode: Any) -> str:
    """The one of MODES that `mode` stands for."""
    if mode == "infer":  # The value of ModeKeys.PREDICT.
        return "predict"
    if mode not in MODES:
        arguments.refuse("mode", mode, "not a mode", "Use 'train', 'eval' or 'predict'.")
    return mode


class Master(NamedTuple):
    field: str  # "master" or "evaluation_master".
    value: Any


@dataclass(frozen=True)
class TpuSettings:
    """Fields have TensorFlow's names, and hold whatever the user gave it, however wrong."""

    # TPUConfig
    iterations_per_loop: Any = UNKNOWN
    num_shards: Any = None
    num_cores_per_replica: Any = None
    per_host_input_for_training: Any = PER_HOST_V1
    eval_training_input_configuration: Any = PER_HOST_V1
    tpu_job_name: Any = None
    initial_infeed_sleep_secs: Any = None
    input_partition_dims: Any = None
    experimental_host_call_every_n_steps: Any = 1
    experimental_feed_hook: Any = None
    # RunConfig
    stray_tpu_config: Any = None  # The value of `tpu_config`, if it is not a TPUConfig.
    master: Any = UNKNOWN
    evaluation_master: Any = UNKNOWN
    cluster: Mapping[str, int] = field(default_factory=dict)  # The number of tasks in each job.
    model_dir: Any = UNKNOWN
    save_checkpoints_steps: Any = UNKNOWN
    save_checkpoints_secs: Any = UNKNOWN
    # TPUEstimator, and the call
    use_tpu: Any = UNKNOWN  # None for a plain Estimator, which has no such choice.
    eval_on_tpu: Any = True
    batch_sizes: Mapping[str, Any] = field(default_factory=dict)  # By mode; only those that are set.
    batch_axis: Any = None
    model_fn_arguments: tuple[str, ...] | None = None
    steps: Any = UNKNOWN
    max_steps: Any = UNKNOWN
    paths: Mapping[str, Any] = field(default_factory=dict)  # What the TPU's hosts open, beside `model_dir`.
    # The surroundings
    tpu_type: str | None = None
    tpu_vm: bool = False
    tpu_name: str | None = None
    zone: str | None = None
    project: str | None = None
    tf_version: str | None = None
    runtime_version: str | None = None
    environ: Mapping[str, str] = field(default_factory=dict)

    @property
    def input_mode(self) -> int:
        """The mode in effect. TensorFlow compares with `is`, so what is not one of its constants is PER_HOST_V1."""
        given = self.per_host_input_for_training
        if type(given) is int and given in INPUT_MODES.values():
            return given
        return PER_HOST_V1

    @property
    def sliced(self) -> bool:
        return self.eval_training_input_configuration is SLICED

    def is_sliced_in(self, mode: str) -> bool:
        return self.sliced and mode != "train"

    def runs_on_tpu(self, mode: str) -> bool:
        if not self.use_tpu:
            return False
        return mode != "eval" or bool(self.eval_on_tpu)

    def master_for(self, mode: str) -> Master:
        """The master that `mode` connects to."""
        field_name = "master"
        if mode == "eval" and self.evaluation_master not in (UNKNOWN, self.master):
            field_name = "evaluation_master"
        value = getattr(self, field_name)
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        return Master(field_name, value)


@dataclass(frozen=True)
class MeshSettings:
    """The arguments of validate_mesh."""

    mesh_shape: Any
    tpu_type: str | None
    topology: Any
    model_parallelism: Any
    ensemble_parallelism: Any
    logical_cores_per_chip: int
    layout: Any
    batch_size: Any
    outer_batch_size: int | None
    sequence_length: Any
    dimensions: Any
    framework: str | None
    num_slices: int | None
    dcn_mesh_shape: Any

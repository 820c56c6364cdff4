"""A TPU set-up as plain values, so that the rules need no TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping

from ..base import arguments

MODES = ("train", "eval", "predict")
PER_SHARD_V1, PER_HOST_V1, PER_HOST_V2, BROADCAST, SLICED = 1, 2, 3, 4, 5  # TensorFlow's InputPipelineConfig
INPUT_MODES = {
    "PER_SHARD_V1": PER_SHARD_V1,
    "PER_HOST_V1": PER_HOST_V1,
    "PER_HOST_V2": PER_HOST_V2,
    "BROADCAST": BROADCAST,
}


class _Unknown:
    def __repr__(self) -> str:
        return "<not given>"


UNKNOWN: Any = _Unknown()  # For settings where None has a meaning of its own.


def mode_name(mode: Any) -> str:
    """One of MODES. ModeKeys.PREDICT is spelled "infer"."""
    if mode not in (*MODES, "infer"):
        arguments.refuse("mode", mode, "not a mode", "Use 'train', 'eval' or 'predict'.")
    return "predict" if mode == "infer" else mode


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
    stray_tpu_config: Any = None  # What stands in place of a TPUConfig.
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
    paths: Mapping[str, Any] = field(default_factory=dict)  # Others that the TPU's hosts open.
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
        return given if type(given) is int and given in INPUT_MODES.values() else PER_HOST_V1

    @property
    def sliced(self) -> bool:
        return self.eval_training_input_configuration is SLICED

    def on_tpu(self, mode: str) -> bool:
        return bool(self.use_tpu and (mode != "eval" or self.eval_on_tpu))

    def master_for(self, mode: str) -> tuple[str, Any]:
        """The name and the value of the master that `mode` connects to."""
        separate = mode == "eval" and self.evaluation_master not in (UNKNOWN, self.master)
        name, master = ("evaluation_master", self.evaluation_master) if separate else ("master", self.master)
        return name, master.decode(errors="replace") if isinstance(master, bytes) else master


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

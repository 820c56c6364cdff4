"""check_input_fn: an input pipeline tried on the CPU, before a TPU waits for it."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterable, Sequence

from ...base import arguments, storage
from ...errors import ConfigError, Problem
from ..problems import conclude, either, error, has_error, remaining, silenced_codes
from ..settings import INPUT_MODES, PER_HOST_V1, PER_SHARD_V1, UNKNOWN, mode_name
from .trial import Trial


def check_input_fn(
    input_fn: Callable[..., Any],
    *,
    batch_size: int,
    params: Any = None,
    mode: str = "train",
    input_mode: int | None = None,
    steps: int | None = UNKNOWN,
    files: storage.PathLike | Sequence[storage.PathLike] | None = None,
    scan: bool = False,
    timeout: float = 60.0,
    progress: str = "auto",
    ignore: Iterable[str] = (),
) -> list[Problem]:
    """Build `input_fn` as TPUEstimator would on one host, and pull a batch on the CPU.

    Raises one ConfigError with every error. Otherwise returns the warnings, each of which is logged once a process.
    `input_fn` is called more than once, each time in a new graph.

    Args:
        batch_size: the global batch size, which is put in params["batch_size"].
        params: the estimator's other params, as a dict or HParams. They are copied.
        mode: "train", "eval" or "predict".
        input_mode: TPUConfig's per_host_input_for_training, which decides whether a Dataset is needed.
        steps: how many batches the input must last for. They are counted for at most `timeout` seconds.
        files: the patterns of the input's files. Each must match, and not all files may be empty.
        scan: whether to read every record of `files`, which must be TFRecord files.
        timeout: the seconds to wait for input_fn to return, for a batch, or for a file.
        progress: how the scan shows its progress.
        ignore: the codes to silence.
    """
    silenced, patterns = silenced_codes(ignore), _patterns(files)
    if not callable(input_fn):
        arguments.refuse("input_fn", input_fn, "not a function", "Pass a function of params that returns the dataset.")
    if scan and not patterns:
        arguments.refuse("scan", scan, "a scan needs the files", "Pass files=PATTERN as well.")
    if steps is not None and steps is not UNKNOWN:
        arguments.integer("steps", steps)
    if isinstance(input_mode, bool):
        input_mode = PER_HOST_V1 if input_mode else PER_SHARD_V1
    if input_mode not in (None, *INPUT_MODES.values()):
        arguments.refuse("input_mode", input_mode, "no input mode", f"Use InputPipelineConfig's {either(INPUT_MODES)}.")
    trial = Trial(
        input_fn,
        arguments.integer("batch_size", batch_size),
        params,
        mode_name(mode),
        arguments.seconds("timeout", timeout),
    )

    problems = trial.check_files(patterns, progress if scan else None)
    if not has_error(problem for problem in remaining(problems, silenced) if problem.code != "corrupt-record"):
        problems += trial.check_pipeline(input_mode, steps)
    try:
        return conclude(problems, silenced)
    except ConfigError as refusal:
        raise refusal from trial.failure


def _patterns(files: Any) -> list[str]:
    given = [] if files is None else files if isinstance(files, (list, tuple)) else [files]
    if files is not None and not given:
        raise ConfigError([error("no-files", "files", files, "the list is empty", "Check the pattern that made it.")])
    if not all(isinstance(pattern, (str, bytes, os.PathLike)) for pattern in given):
        arguments.refuse("files", files, "not a path", "Pass a pattern, or a list of them.")
    return [os.fsdecode(pattern) for pattern in given]

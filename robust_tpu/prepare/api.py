"""`prepare_tfds`: plan a dataset, build it in a child process if need be, and load its builder."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any, Callable, Iterator, Mapping

from ..base import arguments
from ..base.failures import transient
from ..base.meter import Meter
from ..base.output import log
from ..base.progress import ProgressEvent, Reporter
from ..base.storage import PathLike, is_remote
from ..datafiles.tfrecord import TFRECORD, tfds_format
from ..errors import PrepareError, RobustTPUError
from . import process, stalls
from .options import LOOKUP_TIMEOUT, RETRIES, STALL_TIMEOUT, PrepareOptions
from .plan import Plan, make_plan, remove_leftovers
from .target import load
from .tfds_paths import wait_for_stat_cache


def prepare_tfds(
    dataset: Any,
    *,
    data_dir: PathLike | None = None,
    stall_timeout: float = STALL_TIMEOUT,
    report_every: float = 10.0,
    on_progress: Callable[[ProgressEvent], None] | None = None,
    progress: str = "auto",
    offline: bool = False,
    lookup_timeout: float = LOOKUP_TIMEOUT,
    retries: int = RETRIES,
    scratch_dir: PathLike | None = None,
    manual_dir: PathLike | None = None,
    direct: bool | None = None,
    check_space: bool = True,
    verify: str = "sizes",
    beam_runner: Any = None,
    beam_options: Any = None,
    download_config: Any = None,
    file_format: Any = None,
    builder_kwargs: Mapping[str, Any] | None = None,
    substitute_versions: bool = False,
) -> Any:
    """Build a TFDS dataset unless it is ready, so that stock `tfds.load` finds it.

    The build runs in a child process, reports its progress, and is ended if it stops advancing.

    Args:
        dataset: A name such as "glue/cola:2.0.0", a builder class, or a builder.
        data_dir: A folder or a bucket's URL. By default TFDS's own folder.
        stall_timeout: Seconds without any progress after which the build is ended.
        report_every: The maximum seconds between two progress reports.
        on_progress: Called with each ProgressEvent, in order, on its own thread. If it blocks or fails, the build
            continues.
        progress: "bars" or "lines" on stderr, "json" on stdout, or "none". "auto" means bars on a terminal or in a
            notebook, and lines elsewhere.
        offline: Make no network call: use only cached and manual files. A bucket as `data_dir` is refused.
        lookup_timeout: Seconds to wait for TFDS's public bucket, or 0 to skip it.
        retries: How many times in a row a download is retried without getting further.
        scratch_dir: A local folder for downloads, extraction and, for a bucket, the shards. By default
            `$ROBUST_TPU_CACHE`, or `~/.cache/robust_tpu`.
        manual_dir: Where manually downloaded files are. By default `downloads/manual` in `data_dir`.
        direct: Write shards straight to the bucket. By default only if they are known not to fit on scratch.
        check_space: Refuse to start a build that is known not to fit on a disk.
        verify: "sizes" checks the metadata and each shard's size. "records" also reads every record.
        beam_runner: A Beam runner or its name.
        beam_options: PipelineOptions, a list of flags or a dict.
        download_config: A `tfds.download.DownloadConfig`, for TFDS's other settings.
        file_format: As for TFDS's `download_and_prepare`.
        builder_kwargs: More arguments for the builder's constructor, such as `{"config": "cola"}`.
        substitute_versions: If the name pins a version that is neither stored nor buildable, use the current one.

    Returns:
        The dataset's builder, ready to read. If `dataset` is a builder, it is the one returned.

    Raises:
        StallError: The build stopped advancing.
        ConfigError: An argument is invalid, or no such dataset is known.
        PrepareError: The build failed for any other reason.

    Examples:
        >>> builder = robust_tpu.prepare_tfds(MyBuilder, data_dir="tfds", offline=True)
        >>> builder.info.splits["train"].num_examples
        40
    """
    options = arguments.collect(PrepareOptions, locals())
    with reporting(dataset, options, progress, report_every, on_progress) as reporter:
        return prepare(dataset, options, reporter)


@contextlib.contextmanager
def reporting(
    dataset: Any,
    options: PrepareOptions,
    style: str,
    report_every: float,
    on_progress: Callable[[ProgressEvent], None] | None = None,
) -> Iterator[Reporter]:
    """Show the progress of work on one dataset, and turn the errors of disks and buckets into PrepareErrors."""
    task = str(getattr(dataset, "name", dataset))
    stream = sys.stdout if style == "json" else sys.stderr
    reporter = Reporter(
        task,
        style=style,
        report_every=report_every,
        on_progress=on_progress,
        stream=stream,
        meter=Meter(stalls.PHASES),
        stall_timeout=options.stall_timeout,
    )
    with reporter:
        try:
            yield reporter
        except RobustTPUError:
            raise
        except Exception as error:
            message = f"{task} failed in phase '{reporter.reading.phase}': {type(error).__name__}: {error}"
            raise transient(PrepareError(message), because=error) from error


def prepare(dataset: Any, options: PrepareOptions, reporter: Reporter) -> Any:
    """Build the dataset unless it is ready, and return its builder."""
    plan = stalls.call_watched(reporter, lambda meter: make_plan(dataset, options, meter, tidy=True))
    if plan.obstacles:
        raise PrepareError(f"{plan.target.folder} is {plan.condition.describe()}, and {'; '.join(plan.obstacles)}.")
    if options.rebuild or not plan.condition.ready:
        _announce_build(plan, reporter.meter)
        _build(plan, options, reporter)
    builder = stalls.call_watched(reporter, lambda _: load(dataset, plan.target))
    _warn_of_unexpected_format(builder, options)
    return builder


def _announce_build(plan: Plan, meter: Meter) -> None:
    condition = plan.condition
    if condition.reason:
        state = "only a sample" if condition.state == "sample" else condition.state
        meter.note(f"{plan.target.folder} is {state} and will be rebuilt: {condition.reason}")
    for need in plan.needs:
        meter.note(f"needs {need}")


def _build(plan: Plan, options: PrepareOptions, reporter: Reporter) -> None:
    inspected_at = time.monotonic()
    try:
        process.run_build(plan, options, reporter)
    except (RobustTPUError, KeyboardInterrupt):
        remove_leftovers(plan, local_only=True)
        raise
    has_seen_old_files = is_remote(plan.target.root) and plan.condition.state != "missing"
    if has_seen_old_files:
        wait_for_stat_cache(since=inspected_at)
        reporter.restart_deadlines()


def _warn_of_unexpected_format(builder: Any, options: PrepareOptions) -> None:
    file_format = tfds_format(builder)
    was_chosen = options.file_format or "file_format" in (options.builder_kwargs or {})
    if file_format != TFRECORD and not was_chosen:
        log.warning(
            "%s is stored as %s, which not every reader takes. If that is meant, pass it as file_format. For "
            "tfds.load and from_tfds, prepare it in another data_dir with file_format='tfrecord'.",
            builder.data_dir,
            file_format,
        )

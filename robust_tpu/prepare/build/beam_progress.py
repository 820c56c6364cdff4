"""Follows how far a build's Beam pipelines have come, and cancels them. Beam's private names live here."""

from __future__ import annotations

import contextlib
import math
import threading
from typing import Any, Callable, Dict, Iterable, Iterator

from ...base.meter import Meter
from ...base.output import log
from ...base.patches import Patches
from .. import beam, tfds_internals
from ..options import PrepareOptions
from ..stalls import IMPORT_TIMEOUT
from . import tfds_patches

Counters = Dict[Any, Any]  # Only whether a value has changed matters.
_LOCAL_POLL_SECONDS = 0.25
_REMOTE_POLL_SECONDS = 10.0
_EXAMPLES_COUNTER = "serialized_examples"

_running: list[Any] = []  # The PipelineResult of the pipeline that was handed to a runner and has not ended, if any.


def watch(patches: Patches, options: PrepareOptions, meter: Meter) -> Any:
    """Have the progress of pipelines counted on `meter`. Returns the runner for the pipelines."""
    import apache_beam
    from apache_beam.runners.portability.fn_api_runner.fn_runner import ProgressRequester
    from apache_beam.runners.worker.bundle_processor import BundleProcessor

    remote = beam.is_remote_runner(beam.runner_name(options) or "direct")
    poll_seconds = _REMOTE_POLL_SECONDS if remote else _LOCAL_POLL_SECONDS
    poll_seconds = min(poll_seconds, options.stall_timeout / 4)
    watcher = _PipelineWatcher(meter, remote, poll_seconds)

    def exit_pipeline(original: Any, *args: Any) -> Any:
        with watcher.running():  # Leaving a pipeline's `with` block runs the pipeline.
            return original(*args)

    def run_pipeline(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _running[:] = [result]
        return result

    def process_bundle(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
        with watcher.processing(processor):
            return original(processor, *args, **kwargs)

    def init_progress_requester(original: Any, requester: Any, worker: Any, bundle: str, *_: Any) -> None:
        original(requester, worker, bundle, poll_seconds, watcher.progress_callback(bundle))

    patches.wrap(ProgressRequester, "__init__", init_progress_requester)
    patches.wrap(apache_beam.Pipeline, "__exit__", exit_pipeline)
    patches.wrap(apache_beam.Pipeline, "run", run_pipeline)
    patches.wrap(BundleProcessor, "process_bundle", process_bundle)
    tfds_patches.follow_beam_counters(patches, watcher.add_writer_count)
    tfds_internals.make_lazy_modules_picklable()
    return beam.runner(options)


def cancel_jobs() -> None:
    """Ask the runner to end the jobs that would outlive this process."""
    for result in list(_running):
        with contextlib.suppress(Exception):
            result.cancel()


class _PipelineWatcher:
    """Reads element counts from the workers on this machine, and the runner's metrics for workers elsewhere."""

    def __init__(self, meter: Meter, remote: bool, poll_seconds: float) -> None:
        self._meter = meter
        self._poll_seconds = poll_seconds
        self._examples = meter.count("generate", "examples")
        self._examples.remote = remote
        self._processors: list[Any] = []  # The bundle processors at work in this process.
        self._counters_by_bundle: dict[str, Counters] = {}  # Of the bundles in other local processes.

    def progress_callback(self, bundle: str) -> Callable[[Any], None]:
        """A function that takes the progress reports of a bundle in another local process."""

        def record(progress: Any) -> None:
            self._counters_by_bundle[bundle] = _element_counts(progress.monitoring_infos, bundle)

        return record

    def add_writer_count(self, name: str, amount: int, split: str) -> None:
        if name == _EXAMPLES_COUNTER:
            self._examples.split = split
            self._examples.add(amount)
        else:
            self._meter.touch()

    @contextlib.contextmanager
    def processing(self, processor: Any) -> Iterator[None]:
        self._meter.touch()
        self._processors.append(processor)
        try:
            yield
        finally:
            self._processors.remove(processor)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Poll the counters while the block runs a pipeline."""
        ended = threading.Event()
        with self._examples:
            if self._examples.remote:
                self._meter.extend_deadline(math.inf)  # Some clusters' runners report nothing until they end.
                self._meter.note("handing the pipeline to its runner; the stall deadline starts with its first metrics")
            else:
                self._meter.extend_deadline(IMPORT_TIMEOUT)  # The workers must start.
            threading.Thread(target=self._poll_until_ended, args=(ended,), name="robust_tpu beam", daemon=True).start()
            try:
                yield
                self._sample()  # For the final number of examples.
            finally:
                ended.set()
                _running.clear()

    def _poll_until_ended(self, ended: threading.Event) -> None:
        previous: Counters = {}
        while not ended.wait(self._poll_seconds):
            current = self._sample()
            if any(previous.get(key) != value for key, value in current.items()):
                self._meter.touch()
            if current:
                previous = current

    def _sample(self) -> Counters:
        """Read all counters, and bring the count of examples up to date. Other threads change the lists meanwhile."""
        try:
            infos = []
            for processor in list(self._processors):
                infos += processor.monitoring_infos()
            counters = _element_counts(infos)
            for bundle_counters in list(self._counters_by_bundle.values()):
                counters.update(bundle_counters)
            counters.update(self._sample_runner())
            return counters
        except Exception as error:
            log.debug("Could not read Beam's metrics: %s", error)
            return {}

    def _sample_runner(self) -> Counters:
        if not _running:
            return {}
        counters = {}
        examples = 0
        for metric in _query_metrics(_running[0]):
            value = _metric_value(metric)
            if metric.key.metric.name == _EXAMPLES_COUNTER:
                examples += value
            if value and _shows_progress(metric.key.metric):
                counters[str(metric.key)] = value
        with self._meter.lock:
            self._examples.add(max(examples - self._examples.done, 0))
        return counters


def _query_metrics(pipeline_result: Any) -> Iterable[Any]:
    if hasattr(pipeline_result, "_metrics"):  # A portable runner's result would repeat its first answer.
        pipeline_result._metrics = None
    metrics = pipeline_result.metrics()
    if hasattr(metrics, "all_metrics"):  # Dataflow keeps its element counts apart from the pipeline's own counters.
        return metrics.all_metrics()
    return metrics.query()["counters"]


def _metric_value(metric: Any) -> int:
    """A count is committed only when its bundle ends, which may take hours. So the attempted count is used too."""
    counts = [value for value in (metric.committed, metric.attempted) if isinstance(value, int)]
    return max(counts, default=0)


def _shows_progress(metric_name: Any) -> bool:
    """Dataflow's own metrics include timers, which always change. Of those metrics, only element counts tell."""
    return metric_name.name == "ElementCount" or not metric_name.namespace.startswith("dataflow")


def _element_counts(monitoring_infos: Iterable[Any], bundle: str = "") -> Counters:
    counters = {}
    for info in monitoring_infos:
        if "element_count" in info.urn:
            labels = str(sorted(info.labels.items()))
            counters[bundle, labels] = info.payload
    return counters

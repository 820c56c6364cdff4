"""Beam builders: which they are, where they run, and how far they have come. Beam's private names live here."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import threading
from typing import Any, Callable, Iterable, Iterator

from ..base.meter import Count, Meter
from ..base.output import log
from ..base.patches import Patches
from . import tfds_internals
from .options import PrepareOptions
from .stalls import IMPORT_TIMEOUT

_LOCAL_RUNNERS = ("direct", "fnapi", "prism")
_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.25, 10.0
_EXAMPLES = "serialized_examples"

_running: list[Any] = []  # The results of the pipelines that were handed to a runner and have not ended.


def is_installed() -> bool:
    return importlib.util.find_spec("apache_beam") is not None


def is_used_by(builder: Any) -> bool:
    """Whether the builder's own methods mention Beam. Only running it would be certain."""
    classes = [cls for cls in type(builder).__mro__ if not cls.__module__.startswith("tensorflow_datasets.core.")]
    codes = [method.__code__ for cls in classes for method in vars(cls).values() if inspect.isfunction(method)]
    words = {word for code in codes for word in (*code.co_names, *code.co_varnames, *code.co_freevars)}
    return bool(words & {"beam", "apache_beam", "read_tfrecord_beam", "_build_pcollection"}) or any(
        code.co_name == "_build_pcollection" or (code.co_name == "_split_generators" and "pipeline" in code.co_varnames)
        for code in codes
    )


def pipeline_options(options: PrepareOptions) -> Any:
    from apache_beam.options.pipeline_options import PipelineOptions

    given = options.beam_options
    if isinstance(given, PipelineOptions):
        return given
    return PipelineOptions([], **given) if isinstance(given, dict) else PipelineOptions(list(given or []))


def runner_name(options: PrepareOptions) -> str | None:
    runner = options.beam_runner
    if runner is None and options.beam_options is not None and is_installed():
        runner = pipeline_options(options).get_all_options().get("runner")
    return runner if runner is None or isinstance(runner, str) else type(runner).__name__


def is_remote_runner(name: str) -> bool:
    return not any(word in name.lower() for word in _LOCAL_RUNNERS)


def runner(options: PrepareOptions) -> Any:
    """The user's runner. Beam's own default would first try to download a program, so ours is the one in Python."""
    if runner_name(options) is not None:
        return options.beam_runner
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    return FnApiRunner()


def cancel() -> None:
    """Ask the runner to end the jobs that would outlive this process."""
    for result in list(_running):
        with contextlib.suppress(Exception):
            result.cancel()


def watch(patches: Patches, options: PrepareOptions, meter: Meter) -> Any:
    """Show the progress of pipelines. Returns their runner."""
    import apache_beam
    from apache_beam.runners.portability.fn_api_runner.fn_runner import ProgressRequester
    from apache_beam.runners.worker.bundle_processor import BundleProcessor

    remote = is_remote_runner(runner_name(options) or "direct")
    poll_seconds = min(_REMOTE_POLL_SECONDS if remote else _LOCAL_POLL_SECONDS, options.stall_timeout / 4)
    watcher = _Watch(meter, remote, poll_seconds)

    def finish_watched(finish: Any, *call: Any) -> Any:
        with watcher.running():
            return finish(*call)

    def run_noted(run: Any, *args: Any, **kwargs: Any) -> Any:
        _running[:] = [run(*args, **kwargs)]
        return _running[0]

    def process_noted(process: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
        with watcher.processing(processor):
            return process(processor, *args, **kwargs)

    def request_progress(stock: Any, requester: Any, worker: Any, bundle: str, *_: Any) -> None:
        stock(requester, worker, bundle, poll_seconds, watcher.follower(bundle))

    patches.wrap(ProgressRequester, "__init__", request_progress)
    patches.wrap(apache_beam.Pipeline, "__exit__", finish_watched)
    patches.wrap(apache_beam.Pipeline, "run", run_noted)
    patches.wrap(BundleProcessor, "process_bundle", process_noted)
    tfds_internals.follow_beam_counters(patches, watcher.counted)
    tfds_internals.make_lazy_modules_picklable()
    return runner(options)


class _Watch:
    """Reads element counts from the workers on this machine, and metrics from the runner for those elsewhere."""

    def __init__(self, meter: Meter, remote: bool, poll_seconds: float) -> None:
        self._meter = meter
        self._poll_seconds = poll_seconds
        self._count: Count = meter.count("generate", "examples")
        self._count.remote = remote
        self._processors: list[Any] = []
        self._bundles: dict[str, dict[Any, Any]] = {}

    def follower(self, bundle: str) -> Callable[[Any], None]:
        """Takes the progress reports of a bundle that runs in another local process."""

        def follow(progress: Any) -> None:
            self._bundles[bundle] = _element_counts(progress.monitoring_infos, bundle)

        return follow

    def counted(self, name: str, amount: int, split: str) -> None:
        if name == _EXAMPLES:
            self._count.split = split
            self._count.add(amount)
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
        ended = threading.Event()
        with self._count:
            # Local workers must start, and some clusters' runners report nothing until they end.
            self._meter.extend_deadline(float("inf") if self._count.remote else IMPORT_TIMEOUT)
            if self._count.remote:
                self._meter.note("handing the pipeline to its runner; the stall deadline starts with its first metrics")
            threading.Thread(target=self._poll, args=(ended,), name="robust_tpu beam", daemon=True).start()
            try:
                yield
                self._sample()
            finally:
                ended.set()
                _running.clear()

    def _poll(self, ended: threading.Event) -> None:
        before: dict[Any, Any] = {}
        while not ended.wait(self._poll_seconds):
            now = self._sample()
            if any(before.get(key) != value for key, value in now.items()):
                self._meter.touch()
            before = now or before

    def _sample(self) -> dict[Any, Any]:
        try:
            infos = [info for processor in list(self._processors) for info in processor.monitoring_infos()]
            elsewhere = {key: value for counts in list(self._bundles.values()) for key, value in counts.items()}
            return {**_element_counts(infos), **elsewhere, **self._metrics()}
        except Exception as error:
            log.debug("Could not read Beam's metrics: %s", error)
            return {}

    def _metrics(self) -> dict[Any, Any]:
        if not _running:
            return {}
        if hasattr(_running[0], "_metrics"):  # A portable runner's result would repeat its first answer.
            _running[0]._metrics = None
        metrics = _running[0].metrics()
        # Dataflow keeps its element counts apart from the pipeline's own counters, and among timers that always change.
        results = metrics.all_metrics() if hasattr(metrics, "all_metrics") else metrics.query()["counters"]
        # A count is committed only when its bundle ends, which may take hours.
        values = [(result.key, [result.committed, result.attempted]) for result in results]
        counts = [(key, max([value for value in pair if isinstance(value, int)], default=0)) for key, pair in values]
        examples = sum(value for key, value in counts if key.metric.name == _EXAMPLES)
        with self._meter.lock:
            self._count.add(max(examples - self._count.done, 0))
        return {
            str(key): value
            for key, value in counts
            if value and (key.metric.name == "ElementCount" or not key.metric.namespace.startswith("dataflow"))
        }


def _element_counts(infos: Iterable[Any], bundle: str = "") -> dict[Any, Any]:
    return {(bundle, str(sorted(info.labels.items()))): info.payload for info in infos if "element_count" in info.urn}

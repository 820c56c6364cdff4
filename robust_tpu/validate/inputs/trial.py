"""What the checks of an input have in common: its files, its failures and its length."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Iterable, Iterator, Sequence

from ...base.blocking import call_with_deadline
from ...base.deadline import Deadline
from ...base.extras import tensorflow
from ...errors import Problem, StallError
from ...units import format_seconds
from .. import hardware
from ..problems import error, warning
from . import diagnosis, files, graphs
from .pipeline import Length, Pipeline

# How far an input that may be endless is read to look for its end, when no number of steps is asked for.
PROBE_BATCHES, PROBE_SECONDS = 1000, 2.0
_SPINS = (
    "Look for repeat() before a filter that keeps nothing, before empty files or before ignore_errors(). "
    "If it is only slow, as when a shuffle buffer fills, raise timeout."
)


class Trial:
    """One check of one input. `failure` keeps what the user's pipeline raised."""

    def __init__(self, source: Any, batch_size: int, mode: str, timeout: float) -> None:
        self._source, self._batch_size, self._mode, self._timeout = source, batch_size, mode, timeout
        self._paths: list[str] = []
        self.failure: Exception | None = None

    @property
    def _tf(self) -> Any:
        return tensorflow()

    def check_files(self, patterns: Sequence[str], scan_progress: str | None) -> list[Problem]:
        if not patterns:
            return []

        def check(advance: Callable[[], None]) -> Iterator[Problem]:
            for pattern in patterns:
                advance()
                found = files.find(pattern)
                self._paths += found
                if not found:
                    yield files.no_match("files", pattern)
            self._paths = sorted(set(self._paths))
            yield from files.empty_files(self._paths, advance)
            if scan_progress and self._paths:
                yield from files.scan(self._paths, advance, scan_progress)

        try:
            return self._search(check, restarts=True)
        except (StallError, TimeoutError):
            fix = "Check the network and the credentials for that storage, or raise timeout."
            return [self._stalled("files", list(patterns), "the files did not answer", fix)]
        except self._tf.errors.OpError as failure:
            self.failure = failure
            return [error("input-failed", "files", list(patterns), failure.message, "Make the files readable.")]

    def _run(self, pipeline: Pipeline, checks: Iterator[Problem]) -> list[Problem]:
        """What `checks` find in the pipeline, and why it failed or stalled if it did."""
        problems = []
        with pipeline:
            try:
                for problem in checks:
                    problems.append(problem)  # What was found before a failure is kept.
            except StallError:
                problems += self._overdue(pipeline)
            except Exception as failure:
                problems += self._explain(failure, pipeline)
        return problems

    def _explain(self, failure: Exception, pipeline: Pipeline) -> list[Problem]:
        self.failure = failure
        if not pipeline.is_tensorflow:
            return [diagnosis.failed(failure)]
        hints = self._hints(lambda advance: diagnosis.explain(failure, pipeline.definition(), self._paths, advance))
        return hints or [diagnosis.failed(failure)]

    def _python_problems(self, pipeline: Pipeline, hosts: int) -> Iterator[Problem]:
        if not pipeline.is_tensorflow or (hosts == 1 and hardware.on_tpu_vm()):
            return
        graph = pipeline.definition()
        if not graph.node:
            rule = "the pipeline cannot be serialized, so it was not searched for Python code"
            yield warning("not-checked", "input_fn", self._name(), rule, "Read large data from files.")
        for name in graphs.python_calls(graph):
            rule = "Python code cannot run on a remote TPU host, such as a TPU Node or a worker of a TensorFlow pod"
            fix = "Use TensorFlow ops, or write TFRecords first. If each host runs your script, ignore this code."
            yield warning("python-op", "input_fn", name, rule, fix)

    def _length_problems(self, pipeline: Pipeline, length: Length, steps: int | None) -> Iterator[Problem]:
        """`length` counts global batches."""
        if steps is None:
            if self._mode == "train":
                yield from self._finite(pipeline, length)
        elif length.batches < steps and length.is_exact:
            left = self._examples_beyond(int(length.batches))
            rule = f"the input ends after {length.batches} batch(es) of {self._batch_size}"
            rule += f", and {left} example(s) go unused" * bool(left)
            other = "end the pipeline with repeat()" if self._mode == "train" else "pad the examples to a full batch"
            yield error("too-few-batches", "steps", steps, rule, f"Use {length.batches}, or {other}.")
        elif length.batches < steps:
            rule = f"only the first {length.batches} batches were counted in {format_seconds(self._timeout)}"
            yield warning("not-checked", "steps", steps, rule, "Raise timeout, or end the pipeline with repeat().")

    def _finite(self, pipeline: Pipeline, length: Length) -> Iterator[Problem]:
        if length.batches < math.inf and (length.is_exact or graphs.must_end(pipeline.definition())):
            when = (
                f"after {length.batches} batch(es)" if length.is_exact else "some time, as it has no endless repeat()"
            )
            fix = "End the pipeline with repeat(), or pass the steps that it must last for."
            yield warning("finite-input", "input_fn", self._name(), f"the training input will run out {when}", fix)

    def _examples_beyond(self, batches: int) -> int:
        """How many examples drop_remainder leaves out, or 0 if that is not known."""
        return 0

    def _no_data(self, pipeline: Pipeline) -> Iterator[Problem]:
        examples = self._examples_beyond(0)
        if examples:
            rule = f"the input has only {examples} example(s), so not one full batch"
            yield error("no-data", "batch_size", self._batch_size, rule, "Repeat or pad them, or use a smaller batch.")
        else:
            fix = "Check that the files hold records, and that filter, skip and shard leave some."
            yield error("no-data", "input_fn", self._name(), "the input ends before its first batch", fix)
            yield from self._empty_files(pipeline)

    def _overdue(self, pipeline: Pipeline) -> Iterator[Problem]:
        if not (pipeline.tensors or pipeline.is_dataset):
            fix = "Look for a download or a listing in it, or raise timeout."
            yield self._stalled("input_fn", self._name(), "the function did not return", fix)
        else:
            what = f"no batch came after the first {pipeline.pulled}" if pipeline.pulled else "no batch came"
            yield self._stalled("input_fn", self._name(), what, _SPINS)
            yield from self._empty_files(pipeline)

    def _empty_files(self, pipeline: Pipeline) -> list[Problem]:
        if self._paths or not pipeline.is_tensorflow:  # The former were checked first.
            return []
        return self._hints(lambda advance: files.empty_files(diagnosis.files_in(pipeline.definition()), advance))

    def _stalled(self, field: str, value: Any, what: str, fix: str) -> Problem:
        return error("input-stalled", field, value, f"{what} within {format_seconds(self._timeout)}", fix)

    def _hints(self, search: Callable[[Callable[[], None]], Iterable[Problem]]) -> list[Problem]:
        """What a search of the files finds within one timeout. If the search fails too, the first error stands."""
        with contextlib.suppress(StallError, TimeoutError, self._tf.errors.OpError):
            return self._search(search, restarts=False)
        return []

    def _search(self, search: Callable[[Callable[[], None]], Iterable[Problem]], restarts: bool) -> list[Problem]:
        """The search calls its argument as it goes. That restarts the timeout, or ends a search that was given up."""
        deadline = Deadline(self._timeout)

        def advance() -> None:
            if deadline.expired:
                raise TimeoutError
            if restarts:
                deadline.restart()

        try:
            return call_with_deadline(lambda: list(search(advance)), deadline, phase="input check")
        finally:
            deadline.timeout = 0

    def _name(self) -> str:
        return getattr(self._source, "__name__", type(self._source).__name__.lstrip("_"))

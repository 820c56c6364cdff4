"""The steps of check_input_fn: the files, the first batches, and the length of the input."""

from __future__ import annotations

import contextlib
import copy
import time
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

from ...base.blocking import call_with_deadline
from ...base.deadline import Deadline
from ...base.extras import tensorflow
from ...errors import Problem, StallError
from ...units import format_seconds
from .. import tf_internals
from ..problems import error, warning
from ..settings import UNKNOWN
from . import batch_rules, diagnosis, files
from .batch_rules import Shapes
from .pipeline import OneHostContext, Pipeline

_SPINS = (
    "Look for repeat() before a filter that keeps nothing, before empty files or before ignore_errors(). "
    "If it is only slow, as when a shuffle buffer fills, raise timeout."
)


class Trial:
    """One check of one input_fn. `failure` keeps what the user's pipeline raised."""

    def __init__(self, input_fn: Callable[..., Any], batch_size: int, params: Any, mode: str, timeout: float) -> None:
        self._tf = tensorflow()
        self._input_fn, self._names = input_fn, tf_internals.argument_names(input_fn)
        self._batch_size, self._params, self._mode, self._timeout = batch_size, params, mode, timeout
        self._paths: list[str] = []
        self.failure: Exception | None = None

    def check_files(self, patterns: Sequence[str], scan_progress: str | None) -> list[Problem]:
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

    def check_pipeline(self, input_mode: int | None, steps: int | None) -> list[Problem]:
        problems = list(self._call_problems(steps))
        with self._pipeline(self._batch_size) as pipeline:
            try:
                for problem in self._pipeline_problems(pipeline, input_mode, steps):
                    problems.append(problem)  # What was found before a failure is kept.
            except StallError:
                problems += self._overdue(pipeline)
            except Exception as failure:
                problems += self._explain(failure, pipeline)
        return problems

    def _explain(self, failure: Exception, pipeline: Pipeline) -> list[Problem]:
        self.failure = failure
        hints = self._hints(lambda heed: diagnosis.explain(failure, pipeline.graph, self._paths, heed))
        return hints or [diagnosis.failed(failure)]

    def _call_problems(self, steps: int | None) -> Iterator[Problem]:
        if "params" not in self._names:
            rule = "TPUEstimator passes the batch size in an argument called params"
            yield error("missing-params", "input_fn", f"({', '.join(self._names)})", rule, "Add that argument.")
        if steps is None and self._mode == "eval":
            yield error("bad-steps", "steps", None, "on a TPU, eval cannot run to the end of the input", "Pass steps.")

    def _pipeline_problems(self, pipeline: Pipeline, input_mode: int | None, steps: int | None) -> Iterator[Problem]:
        pipeline.build()
        yield from batch_rules.structure(pipeline, self._mode, input_mode)
        yield from batch_rules.dtypes(pipeline)
        yield from batch_rules.shapes(pipeline, self._mode)
        if not pipeline.tensors:
            return
        first = pipeline.pull()
        if first is None:
            yield from self._no_data(pipeline)
            return
        second = pipeline.pull()
        if "params" in self._names:
            yield from self._batch_size_problems(pipeline, first, is_last=second is None)
        if steps is not None and steps is not UNKNOWN:
            yield from self._too_few(1, steps) if second is None else self._length_problems(pipeline, steps)

    def _batch_size_problems(self, pipeline: Pipeline, first: Shapes, is_last: bool) -> Iterable[Problem]:
        """A pipeline for twice the batch size tells a size that follows params from one that only equals it."""
        found = _static_shapes(pipeline)
        is_static = all(None not in shape[:1] for shape in found.values())
        if not is_static and is_last:
            return []  # A lone, short batch looks the same for any size.
        with contextlib.suppress(Exception), self._pipeline(2 * self._batch_size) as other:
            other.build()
            if is_static:
                return list(batch_rules.batch_sizes(self._batch_size, found, _static_shapes(other)))
            rows = [{name: shape[:1] for name, shape in batch.items()} for batch in (first, other.pull() or {})]
            return list(batch_rules.batch_sizes(self._batch_size, *rows))
        rule = "the pipeline failed for twice this size, so it is unknown whether it follows params"
        return [warning("not-checked", "batch_size", self._batch_size, rule, 'Batch by params["batch_size"].')]

    def _length_problems(self, pipeline: Pipeline, steps: int) -> Iterator[Problem]:
        length, ended = pipeline.length(), True
        if length is None:
            length, ended = self._count(pipeline, 2, steps)
        if ended:
            yield from self._too_few(length, steps)
        elif length < steps:
            rule = f"only the first {length} batches were counted in {format_seconds(self._timeout)}"
            yield warning("not-checked", "steps", steps, rule, "Raise timeout, or end the pipeline with repeat().")

    def _count(self, pipeline: Pipeline, count: int, limit: int) -> tuple[int, bool]:
        """Count on from `count`, up to `limit` or the timeout. Also returns whether the input ended."""
        deadline = Deadline(self._timeout, time.monotonic)
        while count < limit and not deadline.expired:
            if pipeline.pull() is None:
                return count, True
            count += 1
        return count, False

    def _too_few(self, length: float, steps: int) -> Iterator[Problem]:
        if length < steps:
            left = self._examples_beyond(int(length))
            rule = f"the input ends after {length} batch(es) of {self._batch_size}"
            rule += f", and {left} example(s) go unused" * bool(left)
            other = "end the pipeline with repeat()" if self._mode == "train" else "pad the examples to a full batch"
            yield error("too-few-batches", "steps", steps, rule, f"Use {length}, or {other}.")

    def _examples_beyond(self, batches: int) -> int:
        """How many examples drop_remainder leaves out, or 0 if batches of 1 cannot tell."""
        used = batches * self._batch_size
        with contextlib.suppress(Exception), self._pipeline(1) as singles:
            singles.build()
            if singles.pull() is not None:
                length, ended = singles.length(), True
                if length is None:
                    length, ended = self._count(singles, 1, used + self._batch_size)
                if ended and used < length < used + self._batch_size:
                    return int(length) - used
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
        if not pipeline.tensors:
            fix = "Look for a download or a listing in it, or raise timeout."
            yield self._stalled("input_fn", self._name(), "the function did not return", fix)
        else:
            what = f"no batch came after the first {pipeline.pulled}" if pipeline.pulled else "no batch came"
            yield self._stalled("input_fn", self._name(), what, _SPINS)
            yield from self._empty_files(pipeline)

    def _empty_files(self, pipeline: Pipeline) -> list[Problem]:
        if self._paths:
            return []  # They were checked first.
        return self._hints(lambda heed: files.empty_files(diagnosis.files_in(pipeline.graph), heed))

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

    def _pipeline(self, batch_size: int) -> Pipeline:
        def make_input() -> Any:
            offered = {
                "params": _filled_in(self._params, batch_size=batch_size),
                "mode": "infer" if self._mode == "predict" else self._mode,
                "config": None,
                "input_context": self._tf.distribute.InputContext(),
            }
            return self._input_fn(**{name: value for name, value in offered.items() if name in self._names})

        return Pipeline(make_input, self._timeout)

    def _name(self) -> str:
        return getattr(self._input_fn, "__name__", type(self._input_fn).__name__)


def _filled_in(params: Any, batch_size: int) -> Any:
    """A copy of `params` with what TPUEstimator adds."""
    if params is None or isinstance(params, Mapping):
        return {"context": OneHostContext(), **copy.deepcopy(dict(params or {})), "batch_size": batch_size}
    params = copy.deepcopy(params)
    params.context, params.batch_size = OneHostContext(), batch_size
    return params


def _static_shapes(pipeline: Pipeline) -> Shapes:
    return {name: [None] if t.shape.ndims is None else t.shape.as_list() for name, t in pipeline.tensors.items()}

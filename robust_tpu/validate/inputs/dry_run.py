"""What the dry runs of an input_fn and of a dataset share: the input's files, its failures and its length."""

from __future__ import annotations

import functools
import math
from typing import Any, Iterator, Sequence

from ...base import tf_storage
from ...base.extras import tensorflow
from ...errors import Problem, StallError
from ...units import format_seconds
from .. import hardware
from ..problems import error, warning
from . import file_rules, root_cause
from .pipeline import Length, Pipeline

# How far an input that may be endless is read to look for its end, when no number of steps is asked for.
PROBE_BATCHES = 1000
PROBE_SECONDS = 2.0

_NO_BATCH_FIX = (
    "Look for repeat() before a filter that keeps nothing, before empty files or before ignore_errors(). "
    "If it is only slow, as when a shuffle buffer fills, raise timeout."
)


class DryRun:
    """One check of one input. `source` is the dataset or the function that the user has passed."""

    def __init__(self, source: Any, batch_size: int, mode: str, timeout: float) -> None:
        self.failure: Exception | None = None  # What the user's pipeline has raised.
        self._source = source
        self._batch_size = batch_size
        self._mode = mode
        self._timeout = timeout
        self._paths: list[str] = []  # The files that the user's patterns match.

    @property
    def _source_name(self) -> str:
        return getattr(self._source, "__name__", type(self._source).__name__.lstrip("_"))

    # The files.

    def check_files(self, patterns: Sequence[str], scan: bool, progress: str) -> list[Problem]:
        """With `scan`, every record is read too, and `progress` is the style in which that is shown."""
        if not patterns:
            return []
        search = functools.partial(self._search_files, patterns, scan, progress)
        try:
            return root_cause.search_files(search, self._timeout, restart_on_advance=True)
        except (StallError, TimeoutError):
            fix = "Check the network and the credentials for that storage, or raise timeout."
            return [self._stall_problem("files", list(patterns), "the files did not answer", fix)]
        except tensorflow().errors.OpError as failure:
            self.failure = failure
            return [error("input-failed", "files", list(patterns), failure.message, "Make the files readable.")]

    def _search_files(
        self, patterns: Sequence[str], scan: bool, progress: str, advance: root_cause.Advance
    ) -> Iterator[Problem]:
        for pattern in patterns:
            advance()
            matches = tf_storage.glob(pattern)
            self._paths += matches
            if not matches:
                yield file_rules.no_match("files", pattern)
        self._paths = sorted(set(self._paths))
        yield from file_rules.empty_files(self._paths, advance)
        if scan and progress and self._paths:
            yield from file_rules.scan(self._paths, advance, progress)

    def _find_empty_files(self, pipeline: Pipeline) -> list[Problem]:
        if self._paths:  # `check_files` has looked at these already.
            return []
        return pipeline.find_empty_files()

    # Failures and stalls.

    def _collect_and_close(self, pipeline: Pipeline, checks: Iterator[Problem]) -> list[Problem]:
        """What the `checks` find in the pipeline, and why the pipeline failed or stalled if it did."""
        problems = []
        with pipeline:
            try:
                for problem in checks:
                    problems.append(problem)  # One at a time, so that those found before a failure are kept.
            except StallError:
                problems += self._explain_stall(pipeline)
            except Exception as failure:
                self.failure = failure
                problems += pipeline.find_root_cause(failure, self._paths) or [root_cause.from_message(failure)]
        return problems

    def _explain_stall(self, pipeline: Pipeline) -> Iterator[Problem]:
        is_built = pipeline.is_dataset or bool(pipeline.specs)
        if not is_built:
            fix = "Look for a download or a listing in it, or raise timeout."
            yield self._stall_problem("input_fn", self._source_name, "the function did not return", fix)
            return
        what = "no batch came"
        if pipeline.pulled:
            what += f" after the first {pipeline.pulled}"
        yield self._stall_problem("input_fn", self._source_name, what, _NO_BATCH_FIX)
        yield from self._find_empty_files(pipeline)

    def _stall_problem(self, field: str, value: Any, what: str, fix: str) -> Problem:
        return error("input-stalled", field, value, f"{what} within {format_seconds(self._timeout)}", fix)

    def _explain_no_data(self, pipeline: Pipeline) -> Iterator[Problem]:
        examples = self._count_dropped_examples(batches=0)
        if examples:
            rule = f"the input has only {examples} example(s), so not one full batch"
            yield error("no-data", "batch_size", self._batch_size, rule, "Repeat or pad them, or use a smaller batch.")
            return
        fix = "Check that the files hold records, and that filter, skip and shard leave some."
        yield error("no-data", "input_fn", self._source_name, "the input ends before its first batch", fix)
        yield from self._find_empty_files(pipeline)

    # Python code in the pipeline.

    def _check_python_calls(self, pipeline: Pipeline, hosts: int) -> Iterator[Problem]:
        if hosts == 1 and hardware.on_tpu_vm():  # The pipeline then runs in this process.
            return
        calls = pipeline.python_calls()
        if calls is None:
            rule = "the pipeline cannot be serialized, so it was not searched for Python code"
            yield warning("not-checked", "input_fn", self._source_name, rule, "Read large data from files.")
            return
        for name in calls:
            rule = "Python code cannot run on a remote TPU host, such as a TPU Node or a worker of a TensorFlow pod"
            fix = "Use TensorFlow ops, or write TFRecords first. If each host runs your script, ignore this code."
            yield warning("python-op", "input_fn", name, rule, fix)

    # The length.

    def _check_length(self, pipeline: Pipeline, length: Length, steps: int | None) -> Iterator[Problem]:
        """`length` counts global batches."""
        if steps is None:
            if self._mode == "train":
                yield from self._check_is_endless(pipeline, length)
            return
        if length.batches >= steps:
            return
        if length.is_exact:
            yield self._too_few_batches(int(length.batches), steps)
        else:
            rule = f"only the first {length.batches} batches were counted in {format_seconds(self._timeout)}"
            yield warning("not-checked", "steps", steps, rule, "Raise timeout, or end the pipeline with repeat().")

    def _too_few_batches(self, batches: int, steps: int) -> Problem:
        rule = f"the input ends after {batches} batch(es) of {self._batch_size}"
        dropped = self._count_dropped_examples(batches)
        if dropped:
            rule += f", and {dropped} example(s) go unused"
        if self._mode == "train":
            fix = f"Use {batches}, or end the pipeline with repeat()."
        else:
            fix = f"Use {batches}, or pad the examples to a full batch."
        return error("too-few-batches", "steps", steps, rule, fix)

    def _check_is_endless(self, pipeline: Pipeline, length: Length) -> Iterator[Problem]:
        if length.batches == math.inf:
            return
        if length.is_exact:
            rule = f"the training input will run out after {length.batches} batch(es)"
        elif pipeline.must_end():
            rule = "the training input will run out some time, as it has no endless repeat()"
        else:
            return
        fix = "End the pipeline with repeat(), or pass the steps that it must last for."
        yield warning("finite-input", "input_fn", self._source_name, rule, fix)

    def _count_dropped_examples(self, batches: int) -> int:
        """How many examples drop_remainder leaves out after so many full batches, or 0 if that is not known."""
        return 0

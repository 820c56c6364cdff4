"""Which builders use Apache Beam, and with which runner and options. `build.beam_progress` follows the pipelines."""

from __future__ import annotations

import importlib.util
import inspect
from types import CodeType
from typing import Any

from .options import PrepareOptions

_LOCAL_RUNNERS = ("direct", "fnapi", "prism")
_BEAM_NAMES = {"beam", "apache_beam", "read_tfrecord_beam", "_build_pcollection"}


def is_installed() -> bool:
    return importlib.util.find_spec("apache_beam") is not None


def is_used_by(builder: Any) -> bool:
    """Whether the builder's own methods mention Beam. Only running the builder would be certain."""
    for cls in type(builder).__mro__:
        if cls.__module__.startswith("tensorflow_datasets.core."):
            continue
        for member in vars(cls).values():
            if inspect.isfunction(member) and _mentions_beam(member.__code__):
                return True
    return False


def _mentions_beam(code: CodeType) -> bool:
    if code.co_name == "_build_pcollection":
        return True
    if code.co_name == "_split_generators" and "pipeline" in code.co_varnames:
        return True
    names = {*code.co_names, *code.co_varnames, *code.co_freevars}
    return bool(names & _BEAM_NAMES)


def pipeline_options(options: PrepareOptions) -> Any:
    from apache_beam.options.pipeline_options import PipelineOptions

    given = options.beam_options
    if isinstance(given, PipelineOptions):
        return given
    if isinstance(given, dict):
        return PipelineOptions([], **given)
    return PipelineOptions(list(given or []))


def runner_name(options: PrepareOptions) -> str | None:
    """The name of the runner that the user chose, directly or in the pipeline's options. None if there is none."""
    chosen = options.beam_runner
    if chosen is None and options.beam_options is not None and is_installed():
        chosen = pipeline_options(options).get_all_options().get("runner")
    if chosen is None or isinstance(chosen, str):
        return chosen
    return type(chosen).__name__


def is_remote_runner(name: str) -> bool:
    return not any(word in name.lower() for word in _LOCAL_RUNNERS)


def runner(options: PrepareOptions) -> Any:
    """The user's runner, or else Beam's pure Python runner. Beam's default would first try to download a program."""
    if runner_name(options) is not None:
        return options.beam_runner
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    return FnApiRunner()

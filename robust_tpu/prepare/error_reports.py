"""Describes, as text, a builder's error and a build process's crash. A traceback cannot leave the build process."""

from __future__ import annotations

import os
import re
import signal
import traceback
from pathlib import Path

from ..base.failures import chain, transient
from ..base.stacks import is_library
from ..errors import PrepareError

_LAST_FRAMES = 3
_BUILDER_FRAMES = 5
_BUILDER_METHODS = ("_info", "_split_generators", "_generate_examples", "_build_pcollection")
_TFDS_DATASET_FILE = re.compile(r"tensorflow_datasets[/\\](?!core[/\\])")
_OUTPUT_BYTES_SHOWN = 4000


def describe_error(error: BaseException) -> str:
    """The error, the builder's own last frames, and the frames in which the error was raised."""
    frames = _traceback_through_builder(error)
    builder_frames = [frame for frame in frames if _is_builder_frame(frame)][-_BUILDER_FRAMES:]
    shown = [frame for frame in frames[:-_LAST_FRAMES] if frame in builder_frames]
    shown += frames[-_LAST_FRAMES:]
    shown = shown[-(_BUILDER_FRAMES + _LAST_FRAMES) :]  # Recursion repeats a frame.
    stack = "".join(traceback.format_list(shown)).rstrip()
    notes = getattr(error, "__notes__", [])
    return "\n".join([f"{type(error).__name__}: {error}", stack, *notes])


def last_builder_frame(error: BaseException) -> str:
    """The builder's last frame in the error's traceback, after a newline, or "" if there is none."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_builder_frame(frame)]
    if not frames:
        return ""
    return "\n" + "".join(traceback.format_list(frames[-1:])).rstrip()


def _traceback_through_builder(error: BaseException) -> traceback.StackSummary:
    """The first traceback in the error's chain that has a frame of the builder, or else the error's own."""
    for link in chain(error):
        frames = traceback.extract_tb(link.__traceback__)
        if any(_is_builder_frame(frame) for frame in frames):
            return frames
    return traceback.extract_tb(error.__traceback__)


def _is_builder_frame(frame: traceback.FrameSummary) -> bool:
    if frame.name in _BUILDER_METHODS or _TFDS_DATASET_FILE.search(frame.filename):
        return True
    return not is_library(frame.filename)


def crash_error(exit_code: int | None, phase: str, output_file: Path) -> PrepareError:
    """The error for a build process that ended without a result. Death by a signal counts as transient."""
    output = _last_output(output_file)
    tail = f" Its last output:\n{output}" if output else ""
    if exit_code is None or exit_code >= 0:
        return PrepareError(f"The build process exited with code {exit_code} in phase '{phase}'.{tail}")
    message = f"The build process was killed by {signal.Signals(-exit_code).name} in phase '{phase}'."
    if exit_code == -signal.SIGKILL:
        message += " Most often the machine has run out of memory."
    return transient(PrepareError(message + tail))


def _last_output(output_file: Path) -> str:
    try:
        with open(output_file, "rb") as file:
            file.seek(max(os.path.getsize(output_file) - _OUTPUT_BYTES_SHOWN, 0))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""

"""A builder's error as text, since a traceback cannot leave the build process."""

from __future__ import annotations

import re
import traceback

from ..base.failures import chain
from ..base.stacks import is_library

_LAST_FRAMES, _BUILDER_FRAMES = 3, 5
_BUILDER_METHODS = ("_info", "_split_generators", "_generate_examples", "_build_pcollection")


def describe(error: BaseException) -> str:
    """The error, the builder's own last frames, and the frames in which it was raised."""
    links = [traceback.extract_tb(link.__traceback__) for link in chain(error)]
    frames = next((frames for frames in links if any(map(_is_the_builders, frames))), links[0])
    own = [frame for frame in frames if _is_the_builders(frame)][-_BUILDER_FRAMES:]
    shown = [frame for frame in frames[:-_LAST_FRAMES] if frame in own] + frames[-_LAST_FRAMES:]
    lines = "".join(traceback.format_list(shown[-_BUILDER_FRAMES - _LAST_FRAMES :]))
    return "\n".join([f"{type(error).__name__}: {error}", lines.rstrip(), *getattr(error, "__notes__", [])])


def own_frames(error: BaseException) -> str:
    """The builder's frame in which a constructor failed, on lines of its own, or "" if there is none."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_the_builders(frame)]
    return "".join(f"\n{text.rstrip()}" for text in traceback.format_list(frames[-1:]))


def _is_the_builders(frame: traceback.FrameSummary) -> bool:
    is_tfds_dataset = re.search(r"tensorflow_datasets[/\\](?!core[/\\])", frame.filename)
    return frame.name in _BUILDER_METHODS or bool(is_tfds_dataset) or not is_library(frame.filename)

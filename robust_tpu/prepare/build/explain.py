"""Turns the error that ended a build into one that names its cause, and drops downloads that may be to blame."""

from __future__ import annotations

import errno
import os
import re
from typing import Any

from ...base.failures import chain
from ...errors import PrepareError, RobustTPUError
from .. import files, resources, tfds_internals
from ..files import Path
from ..places import Places
from ..plan import Plan, manual_instructions
from ..tracebacks import describe
from . import extract
from .download import is_web_page

_LARGEST_EVICTION = 2**30
_NOT_THE_DATA = (ImportError, NameError, SyntaxError, MemoryError)


def explain(
    error: Exception, builder: Any, plan: Plan, unverified: dict[str, Path], offline: bool, last_yield: str
) -> PrepareError:
    """`unverified` has the cached file of each URL in use that has no checksum."""
    places, text = plan.places, str(error)
    if isinstance(error, extract.BadArchive):
        is_ours = places.downloads in error.archive.parents
        if is_ours:
            tfds_internals.evict(error.archive)
        return PrepareError(f"{text} It was removed from the cache: run again." if is_ours else text)
    if isinstance(error, RobustTPUError):
        return PrepareError(text)
    if tfds_internals.is_checksum_error(error):
        return PrepareError(f"A file in {places.manual} is not the one that the builder expects. {text}")
    if builder.MANUAL_DOWNLOAD_INSTRUCTIONS and text.startswith("Manual directory"):
        return PrepareError(f"{plan.target.name} needs {manual_instructions(builder, places)}")
    shortage = explain_shortage(error, plan)
    if shortage:
        return shortage
    lines = [f"The builder of {plan.target.name} failed: {describe(error)}"]
    if last_yield:
        lines.append(f"The example came from:\n{last_yield}")
    if not any(map(_is_the_environments_fault, chain(error))):
        lines += _evict(unverified, places, offline)
        if builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
            lines.append(f"It may lack part of {manual_instructions(builder, places)}")
    return PrepareError("\n".join(lines))


def explain_shortage(error: BaseException, plan: Plan) -> PrepareError | None:
    """The error for a full disk or too many open files, which each library reports in its own way."""
    text = str(error)
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or re.search("No space left|quota exceeded", text):
        return PrepareError(
            f"A disk is full: {text}\nThe build writes to {plan.places.scratch} and {plan.target.root}. Free some, "
            "or pass another scratch_dir, or direct=True to write straight to a bucket. Finished downloads are kept."
        )
    if "Too many open files" in text:
        return PrepareError(f"{text}\nRaise the hard open-file limit (ulimit -Hn) to at least {resources.OPEN_FILES}.")
    return None


def _is_the_environments_fault(error: BaseException) -> bool:
    """A missing package, program or memory, or a typo. Beam passes on only the text of its workers' errors."""
    is_program = isinstance(error, FileNotFoundError) and os.sep not in str(error.filename or os.sep)
    return isinstance(error, _NOT_THE_DATA) or is_program or "No module named" in str(error)


def _evict(unverified: dict[str, Path], places: Places, offline: bool) -> list[str]:
    """A download without a checksum may be what broke the builder, so the next run must not trust it."""
    lines = []
    for url, file in unverified.items():
        with files.if_present():
            doubt = f"{url} {'is a web page' if is_web_page(file) else 'has no checksum, and may be truncated'}"
            if offline or file.stat().length > _LARGEST_EVICTION:
                lines.append(f"{doubt}. To fetch it again, delete {places.cache}.")
            else:
                tfds_internals.evict(file)
                lines.append(f"{doubt}. It was removed from the cache.")
    return lines if len(lines) <= 5 else [*lines[:4], f"The same applies to {len(lines) - 4:,} more downloads."]

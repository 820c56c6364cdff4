"""Turns the error that ended a build into one that names its cause, and evicts downloads that may be to blame."""

from __future__ import annotations

import errno
import os
import re
from typing import Any

from ...base.failures import chain
from ...errors import PrepareError, RobustTPUError
from .. import resources, tfds_internals, tfds_paths
from ..error_reports import describe_error
from ..folders import BuildFolders
from ..plan import Plan, manual_instructions
from ..tfds_paths import Path
from .download import is_web_page
from .extract import BadArchive

_LARGEST_EVICTION_BYTES = 2**30
_MOST_EVICTION_LINES = 5
_ENVIRONMENT_ERRORS = (ImportError, NameError, SyntaxError, MemoryError)


def explain_and_evict(
    error: Exception, builder: Any, plan: Plan, unverified: dict[str, Path], offline: bool, last_yield: str
) -> PrepareError:
    """The error to report. `unverified` has the cached file of each URL in use that has no checksum."""
    folders = plan.folders
    if isinstance(error, BadArchive):
        if folders.downloads not in error.archive.parents:  # The archive is the user's own file.
            return PrepareError(str(error))
        tfds_internals.evict(error.archive)
        return PrepareError(f"{error} It was removed from the cache: run again.")
    known_failure = _explain_known_failure(error, builder, plan)
    if known_failure is not None:
        return known_failure

    lines = [f"The builder of {plan.target.name} failed: {describe_error(error)}"]
    if last_yield:
        lines.append(f"The example came from:\n{last_yield}")
    data_may_be_at_fault = not any(_is_fault_of_environment(link) for link in chain(error))
    if data_may_be_at_fault:
        lines += _evict_unverified(unverified, folders, offline)
        if builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
            lines.append(f"It may lack part of {manual_instructions(builder, folders)}")
    return PrepareError("\n".join(lines))


def _explain_known_failure(error: Exception, builder: Any, plan: Plan) -> PrepareError | None:
    text = str(error)
    if isinstance(error, RobustTPUError):
        return PrepareError(text)
    if tfds_internals.is_checksum_error(error):
        return PrepareError(f"A file in {plan.folders.manual} is not the one that the builder expects. {text}")
    if builder.MANUAL_DOWNLOAD_INSTRUCTIONS and text.startswith("Manual directory"):
        return PrepareError(f"{plan.target.name} needs {manual_instructions(builder, plan.folders)}")
    return explain_shortage(error, plan)


def explain_shortage(error: BaseException, plan: Plan) -> PrepareError | None:
    """The error for a full disk or too many open files, which each library reports in its own way."""
    text = str(error)
    has_disk_full_errno = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    if has_disk_full_errno or re.search("No space left|quota exceeded", text):
        return PrepareError(
            f"A disk is full: {text}\nThe build writes to {plan.folders.scratch} and {plan.target.root}. Free some, "
            "or pass another scratch_dir, or direct=True to write straight to a bucket. Finished downloads are kept."
        )
    if "Too many open files" in text:
        return PrepareError(f"{text}\nRaise the hard open-file limit (ulimit -Hn) to at least {resources.OPEN_FILES}.")
    return None


def _is_fault_of_environment(error: BaseException) -> bool:
    """Whether the cause is a missing package, program or memory, or a typo in the code."""
    if isinstance(error, _ENVIRONMENT_ERRORS):
        return True
    if isinstance(error, FileNotFoundError) and error.filename and os.sep not in str(error.filename):
        return True  # A bare name is a program's.
    return "No module named" in str(error)  # Beam passes on only the text of its workers' errors.


def _evict_unverified(unverified: dict[str, Path], folders: BuildFolders, offline: bool) -> list[str]:
    """Evict the downloads without a checksum, which may have broken the builder. Returns lines for the error."""
    lines = []
    for url, file in unverified.items():
        with tfds_paths.ignore_missing():
            doubt = "is a web page" if is_web_page(file) else "has no checksum, and may be truncated"
            if offline or file.stat().length > _LARGEST_EVICTION_BYTES:
                lines.append(f"{url} {doubt}. To fetch it again, delete {folders.cache}.")
            else:
                tfds_internals.evict(file)
                lines.append(f"{url} {doubt}. It was removed from the cache.")
    if len(lines) <= _MOST_EVICTION_LINES:
        return lines
    shown = lines[: _MOST_EVICTION_LINES - 1]
    return [*shown, f"The same applies to {len(lines) - len(shown):,} more downloads."]

"""Handling any exception: whether it is transient, its one-line summary, and exiting on it."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import re
import sys
from inspect import getattr_static
from typing import Iterator, TypeVar

from ..errors import EXIT_STALLED, RobustTPUError, StallError
from . import error_texts

E = TypeVar("E", bound=RobustTPUError)
LINE_LIMIT = 300

# Class names, which avoids importing requests, aiohttp, botocore, Google's clients and TensorFlow.
_TRANSIENT_TYPE = re.compile(
    r"Connect(ion|or)?(Error|Closed)|Disconnected|Timeout|Unavailable|AbortedError|DeadlineExceeded|IncompleteRead"
    r"|ChunkedEncoding|ClientPayload|^ProtocolError|RetryError|TransportError|gaierror|SSLEOFError|^timeout$"
)
_TRANSIENT_ERRNOS = {errno.EIO, errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENOTCONN}
TRANSIENT_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505}
_STACK_LINE = re.compile(r'\s*File ".*", line \d+|\s+\S+\.py:\d+ ')
_NOISE = re.compile(r"\[\[|Detected at|Node: |Graph execution error|in (user|converted) code|Traceback|\d+ (succ|der)")
_NESTED_ERROR = re.compile(r"[\w.]*(Error|Exception): ")
_marked: collections.deque[str] = collections.deque(maxlen=16)


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def is_transient(error: BaseException) -> bool:
    """Whether the network, the storage or a lost worker is at fault, so that another try may succeed."""
    for link in chain(error):
        if isinstance(link, RobustTPUError) and link.exit_code == EXIT_STALLED:
            return True
        if not isinstance(link, RobustTPUError) and _is_transient_itself(link):
            return True
    return False


def transient(error: E, because: BaseException | None = None) -> E:
    """Give one of our errors the exit code of a transient one: always, or only if `because` is transient."""
    if because is None or is_transient(because):
        error.exit_code = EXIT_STALLED
        _marked.append(str(error))
    return error


def plain_message(error: BaseException) -> str:
    """The message on one line, without the stacks and node names that TensorFlow puts in it."""
    message = getattr(error, "message", None) if type(error).__module__.startswith("tensorflow") else None
    lines = re.sub(r"\{\{.*?\}\} ?", "", message if isinstance(message, str) else str(error)).splitlines()
    if any(map(_STACK_LINE.match, lines)):
        nested = [line for line in lines if _NESTED_ERROR.match(line.lstrip())]
        lines = nested[-1:] or [line for line in lines if re.match(r"\S|\s+\(\d\) ", line)] or lines[-1:]
    text = " ".join(line for line in lines if not _NOISE.match(line.strip()))
    return printable(text)


def printable(text: str) -> str:
    """The text on one line, with no character that a terminal would obey."""
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def summary_line(error: BaseException) -> str:
    """The error's type and message. A long one loses its middle, since the reason often comes last."""
    words, name = plain_message(error), type(error).__name__
    return shorten(words if words.startswith(f"{name}: ") else f"{name}: {words}".rstrip(": "), LINE_LIMIT)


def why_it_failed(error: BaseException) -> str:
    return error.report.cause if isinstance(error, StallError) else summary_line(error)


def shorten(text: str, limit: int) -> str:
    half = (limit - len(" ... ")) // 2
    return text if len(text) <= limit else f"{text[:half]} ... {text[-half:]}"


def exit_at_once(code: int) -> None:
    """End the process without waiting for threads or exit handlers."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be None, or closed.
            stream.flush()
    os._exit(code)


def _is_transient_itself(error: BaseException) -> bool:
    owners = (error, getattr_static(error, "response", None))
    statuses = [getattr_static(owner, name, None) for owner in owners for name in ("code", "status", "status_code")]
    return (
        any(_TRANSIENT_TYPE.search(parent.__name__) for parent in type(error).__mro__)
        or (isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS)
        or any(isinstance(status, int) and status in TRANSIENT_STATUSES for status in statuses)
        or error_texts.TRANSIENT.search(str(error)) is not None
        # Of an error in a dataset's generator, TensorFlow passes on only the text.
        or any(text in str(error) for text in _marked)
    )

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
_STATUS_ATTRIBUTES = ("code", "status", "status_code")
# The messages of our own errors that `transient` has marked lately.
_transient_messages: collections.deque[str] = collections.deque(maxlen=16)

# Parts of TensorFlow's messages.
_NODE_TAG = re.compile(r"\{\{.*?\}\} ?")
_STACK_LINE = re.compile(r'\s*File ".*", line \d+|\s+\S+\.py:\d+ ')
_NESTED_ERROR = re.compile(r"[\w.]*(Error|Exception): ")
_MESSAGE_LINE = re.compile(r"\S|\s+\(\d\) ")  # Not indented, or else one of several numbered errors.
_NOISE = re.compile(r"\[\[|Detected at|Node: |Graph execution error|in (user|converted) code|Traceback|\d+ (succ|der)")


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        if error.__cause__:
            error = error.__cause__
        elif error.__suppress_context__:
            return
        else:
            error = error.__context__


def is_transient(error: BaseException) -> bool:
    """Whether the network, the storage or a lost worker is at fault, so that another try may succeed."""
    return any(_is_transient_itself(link) for link in chain(error))


def _is_transient_itself(error: BaseException) -> bool:
    if isinstance(error, RobustTPUError):
        return error.exit_code == EXIT_STALLED
    if _has_transient_http_status(error):
        return True
    if any(_TRANSIENT_TYPE.search(parent.__name__) for parent in type(error).__mro__):
        return True
    if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS:
        return True
    text = str(error)
    if error_texts.TRANSIENT.search(text):
        return True
    # TensorFlow passes on only the text of an error in a dataset's generator.
    return any(message in text for message in _transient_messages)


def _has_transient_http_status(error: BaseException) -> bool:
    """Attributes are read statically, so that no property of another library's error runs."""
    response = getattr_static(error, "response", None)
    for owner in (error, response):
        for name in _STATUS_ATTRIBUTES:
            status = getattr_static(owner, name, None)
            if isinstance(status, int) and status in TRANSIENT_STATUSES:
                return True
    return False


def transient(error: E, because: BaseException | None = None) -> E:
    """Give one of our errors the exit code of a transient one: always, or only if `because` is transient."""
    if because is None or is_transient(because):
        error.exit_code = EXIT_STALLED
        _transient_messages.append(str(error))
    return error


def plain_message(error: BaseException) -> str:
    """The message on one line, without the stacks and node names that TensorFlow puts in it."""
    lines = _NODE_TAG.sub("", _message_of(error)).splitlines()
    if any(_STACK_LINE.match(line) for line in lines):
        lines = _without_stacks(lines)
    text = " ".join(line for line in lines if not _NOISE.match(line.strip()))
    return printable(text)


def _message_of(error: BaseException) -> str:
    if type(error).__module__.startswith("tensorflow"):
        message = getattr(error, "message", None)
        if isinstance(message, str):
            return message
    return str(error)


def _without_stacks(lines: list[str]) -> list[str]:
    """Of a message that holds a traceback, the lines that say what went wrong."""
    nested_errors = [line for line in lines if _NESTED_ERROR.match(line.lstrip())]
    if nested_errors:
        return nested_errors[-1:]
    message_lines = [line for line in lines if _MESSAGE_LINE.match(line)]
    return message_lines or lines[-1:]


def printable(text: str) -> str:
    """The text on one line, with no character that a terminal would obey."""
    if not text.isprintable():
        unprintable = {ord(character): " " for character in set(text) if not character.isprintable()}
        text = text.translate(unprintable)
    return " ".join(text.split())


def summary_line(error: BaseException) -> str:
    """The error's type and message. A long one loses its middle, since the reason often comes last."""
    line = plain_message(error)
    prefix = f"{type(error).__name__}: "
    if not line.startswith(prefix):
        line = (prefix + line).rstrip(": ")
    return shorten(line, LINE_LIMIT)


def why_it_failed(error: BaseException) -> str:
    """A stall's cause, or the summary of any other error."""
    if isinstance(error, StallError):
        return error.report.cause
    return summary_line(error)


def shorten(text: str, limit: int) -> str:
    """The text, without its middle if it is longer than `limit`."""
    if len(text) <= limit:
        return text
    half = (limit - len(" ... ")) // 2
    return f"{text[:half]} ... {text[-half:]}"


def exit_at_once(code: int) -> None:
    """End the process without waiting for threads or exit handlers."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be None, or closed.
            stream.flush()
    os._exit(code)

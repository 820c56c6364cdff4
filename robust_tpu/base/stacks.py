"""The one way to read stacks: this process's directly, and another's through a dump that it writes on request."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import linecache
import os
import re
import signal
import socket
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Dict, List, NamedTuple

from . import threads

if hasattr(signal, "SIGRTMIN"):  # Few programs use real-time signals.
    INTERRUPT_SIGNAL = signal.SIGRTMIN + 2
    SENTINEL_SIGNAL = signal.SIGRTMIN + 3
    PARENT_SIGNAL = signal.SIGRTMIN + 4
else:  # macOS has none.
    INTERRUPT_SIGNAL = signal.SIGUSR1
    SENTINEL_SIGNAL = signal.SIGUSR2
    PARENT_SIGNAL = getattr(signal, "SIGINFO", 0)

STANDING_BY = "_stand_by"  # The function in which an idle thread of ours waits. Reports leave such a thread out.
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(traceback.__file__) + os.sep
_INSTALLED = re.compile(r"/(site|dist)-packages/|^<frozen |\.pyx$")
# In faulthandler's output. A thread's heading begins with "Thread" or "Current thread".
_DUMPED_THREAD = re.compile(r"hread (0x\w+).*\n((?:  .*\n)+)")
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')

_lock = threading.RLock()  # Keeps one reader from enabling the garbage collector while another reads.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Frame(NamedTuple):
    """One entry of a stack. Unlike Python's frame, it keeps no variables alive."""

    file: str  # For an installed package, relative to site-packages.
    line: int
    function: str
    code: str = ""

    def __str__(self) -> str:
        text = f"{self.file}:{self.line} in {self.function}"
        if self.code:
            text += f": {self.code}"
        return text


Stacks = Dict[str, List[Frame]]  # By thread, the most relevant first. Each begins with its outermost frame.


def read_frames(only: int | None = None) -> dict[int, list[tuple[FrameType, int]]]:
    """By thread id, the frames and line numbers of every thread, or of `only` one. The innermost comes first.

    The garbage collector is off meanwhile: on Python 3.11, a collection in here can deadlock (CPython's gh-106883).
    """
    with _lock:
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            innermost = sys._current_frames()  # noqa: TID251
            # Start at the caller. If this frame were among its own variables, that cycle would keep every thread's
            # frames alive until a collection.
            innermost[threading.get_ident()] = sys._getframe(1)
            if only is not None:
                innermost = {ident: frame for ident, frame in innermost.items() if ident == only}
            return {ident: list(traceback.walk_stack(frame)) for ident, frame in innermost.items()}
        finally:
            if was_collecting:
                gc.enable()


def is_library(file: str) -> bool:
    """Whether a source file belongs to robust_tpu, to Python or to an installed package, rather than to the user."""
    return file.startswith((PACKAGE_FOLDER, _STANDARD_LIBRARY)) or bool(_INSTALLED.search(file))


def is_standard(file: str) -> bool:
    """Whether a source file belongs to Python itself."""
    return file.startswith((_STANDARD_LIBRARY, "<frozen ")) and "-packages/" not in file


def is_own_function(file: str, function: str) -> bool:
    """Whether a frame is in the user's code. A comprehension is part of the function around it."""
    return not is_library(file) and function not in ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")


def describe(frame: FrameType, line: int) -> Frame:
    return _frame_with_code(frame.f_code.co_filename, line, frame.f_code.co_name)


@functools.lru_cache(maxsize=4096)
def _frame_with_code(path: str, line: int | None, function: str) -> Frame:
    line = line or 0  # Some instructions have no line.
    return Frame(_short_path(path), line, function, linecache.getline(path, line).strip())


def _short_path(path: str) -> str:
    return path.rpartition(f"site-packages{os.sep}")[2]


def thread_stacks(first: int | None = None, continued_on: int | None = None) -> Stacks:
    """Every thread's stack, starting with thread `first`.

    If thread `continued_on` is making a call for `first`, the two stacks are joined into one.
    """
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = _describe_threads(read_frames(), first)  # A variable here that held the frames would make a cycle.
    if first in stacks and continued_on in stacks:
        stacks[first] += stacks.pop(continued_on)
    return {f"{names.get(ident, 'native thread')} ({ident:#x})": stack for ident, stack in stacks.items()}


def _describe_threads(by_thread: dict[int, list[tuple[FrameType, int]]], first: int | None) -> dict[int, list[Frame]]:
    stacks = {}
    for ident in sorted(by_thread, key=lambda ident: ident != first):
        frames = by_thread[ident]
        innermost, _ = frames[0]
        outermost, _ = frames[-1]
        is_idle_helper = innermost.f_code.co_name == STANDING_BY or outermost.f_code is _answer_dump_requests.__code__
        if not is_idle_helper:
            stacks[ident] = [describe(frame, line) for frame, line in reversed(frames)]
    return stacks


def format_stacks(stacks: Stacks) -> str:
    lines = []
    for thread, stack in stacks.items():
        lines.append(f"{thread}:\n")
        lines += [f"  {frame}\n" for frame in stack]
    return "".join(lines)


# The stacks of another process.


def serve_dumps(number: int, path_or_descriptor: str | int) -> None:
    """Let another process call `request_dump`, with the same signal `number` and the same file.

    A thread answers, with the GIL, so that no stack changes under it. If native code holds the GIL, the C handler of
    the signal answers instead. That can crash a process whose threads are running Python, so it comes second.

    The descriptor is never closed: by the time Python exits, the script may have closed it and the number be another's.
    """
    if isinstance(path_or_descriptor, str):
        descriptor = os.open(path_or_descriptor, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    else:
        descriptor = path_or_descriptor
    faulthandler.register(number, descriptor)
    with contextlib.suppress(OSError, RuntimeError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
        requests.bind(_request_address(os.getpid(), number))
        threads.start_unlisted(_answer_dump_requests, requests.detach(), descriptor)


def _request_address(pid: int, number: int) -> str:
    """The name of an abstract socket, which needs no file. Only Linux has these."""
    return f"\0robust_tpu-stacks-{pid}-{number}"


def _answer_dump_requests(requests: int, descriptor: int) -> None:
    threads.block_signals()
    with contextlib.suppress(OSError):
        while os.read(requests, 1):
            faulthandler.dump_traceback(descriptor)


def request_dump(pid: int, number: int, path_or_descriptor: str | int) -> Stacks:
    """The stacks of a process, even a stopped one, with its main thread first. Empty if it gives none within 3 s."""
    dump = b""
    with contextlib.suppress(OSError), open(path_or_descriptor, "rb") as file:
        start = file.seek(0, os.SEEK_END)
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as request:
            request.sendto(b"?", socket.MSG_DONTWAIT, _request_address(pid, number))
            dump = _await_dump(pid, file.fileno(), start, seconds=1)
        if not dump:
            os.kill(pid, number)
            dump = _await_dump(pid, file.fileno(), start, seconds=2)
    return _parse_dump(dump.decode(errors="replace"))


def _await_dump(pid: int, descriptor: int, start: int, seconds: int) -> bytes:
    """Wake the process if it is stopped, and return what it writes after offset `start`, once that stops growing."""
    with contextlib.suppress(ProcessLookupError):  # The request may have woken it, and it has ended.
        os.kill(pid, signal.SIGCONT)
    dump = b""
    for _ in range(10 * seconds):
        time.sleep(0.1)
        previous = dump
        dump = os.pread(descriptor, 1 << 20, start)
        if dump and dump == previous:
            break
    return dump


def _parse_dump(dump: str) -> Stacks:
    """faulthandler writes the main thread last, and each stack's outermost frame last."""
    stacks = {}
    for ident, text in reversed(_DUMPED_THREAD.findall(dump)):
        is_idle_helper = STANDING_BY in text or _answer_dump_requests.__name__ in text
        if "File" in text and not is_idle_helper:
            entries = reversed(_DUMPED_FRAME.findall(text))
            stacks[f"thread {ident}"] = [Frame(_short_path(path), int(line), name) for path, line, name in entries]
    return stacks

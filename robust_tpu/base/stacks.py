"""The one way to read stacks: this process's directly, and another's through a dump that it writes on request."""

from __future__ import annotations

import _thread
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

# Few programs use real-time signals. macOS has none.
INTERRUPT_SIGNAL, SENTINEL_SIGNAL, PARENT_SIGNAL = (
    range(signal.SIGRTMIN + 2, signal.SIGRTMIN + 5)
    if hasattr(signal, "SIGRTMIN")
    else (signal.SIGUSR1, signal.SIGUSR2, getattr(signal, "SIGINFO", 0))
)
STANDING_BY = "_stand_by"  # The function in which an idle thread of ours waits. Reports leave such a thread out.
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(traceback.__file__) + os.sep
_INSTALLED = re.compile(r"/(site|dist)-packages/|^<frozen |\.pyx$")
_lock = threading.RLock()  # Keeps one reader from enabling the garbage collector while another reads.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Frame(NamedTuple):
    file: str  # For an installed package, relative to site-packages.
    line: int
    function: str
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" + (f": {self.code}" if self.code else "")


Stacks = Dict[str, List[Frame]]  # By thread, the most relevant first. Each begins with its outermost frame.


def read_frames(only: int | None = None) -> dict[int, list[tuple[FrameType, int]]]:
    """By thread id, the frames and line numbers of every thread, or of `only` one. The innermost comes first.

    The garbage collector is off meanwhile: on Python 3.11, a collection in here can deadlock (CPython's gh-106883).
    """
    with _lock:
        collecting = gc.isenabled()
        try:
            gc.disable()
            threads = sys._current_frames()  # noqa: TID251
            # With this frame among its own variables, every thread's frames would live on until a collection.
            threads[threading.get_ident()] = sys._getframe(1)
            return {
                ident: list(traceback.walk_stack(frame)) for ident, frame in threads.items() if only in (None, ident)
            }
        finally:
            if collecting:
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
    return _with_code(frame.f_code.co_filename, line, frame.f_code.co_name)


@functools.lru_cache(maxsize=4096)
def _with_code(path: str, line: int, function: str) -> Frame:
    return _frame(path, line, function, linecache.getline(path, line or 0).strip())


def thread_stacks(first: int | None = None, continued_on: int | None = None) -> Stacks:
    """Every thread's stack, starting with thread `first`, which is joined to the one that makes a call for it."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = {
        ident: [describe(*entry) for entry in reversed(frames)]
        for ident, frames in sorted(read_frames().items(), key=lambda item: item[0] != first)
        if frames[-1][0].f_code is not _answer_dump_requests.__code__ and frames[0][0].f_code.co_name != STANDING_BY
    }
    if first in stacks and continued_on in stacks:
        stacks[first] += stacks.pop(continued_on)
    return {f"{names.get(ident, 'native thread')} ({ident:#x})": stack for ident, stack in stacks.items()}


def serve_dumps(number: int, path_or_descriptor: str | int) -> None:
    """Let another process call `request_dump`.

    A thread answers, with the GIL, so that no stack changes under it. If native code holds the GIL, the C handler of
    signal `number` answers instead. That can crash a process whose threads are running Python, so it comes second.

    The descriptor is never closed: by the time Python exits, the script may have closed it and the number be another's.
    """
    is_path = isinstance(path_or_descriptor, str)
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
    descriptor = os.open(str(path_or_descriptor), flags) if is_path else int(path_or_descriptor)
    faulthandler.register(number, descriptor)
    with contextlib.suppress(OSError, RuntimeError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
        requests.bind(_address(os.getpid(), number))
        _thread.start_new_thread(_answer_dump_requests, (requests.detach(), descriptor))


def _address(pid: int, number: int) -> str:
    """The name of a socket that needs no file. Only Linux has these."""
    return f"\0robust_tpu-stacks-{pid}-{number}"


def _answer_dump_requests(requests: int, descriptor: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.Signals)  # They are for the script's own threads.
    with contextlib.suppress(OSError):
        while os.read(requests, 1):
            faulthandler.dump_traceback(descriptor)


def request_dump(pid: int, number: int, path_or_descriptor: str | int) -> Stacks:
    """The stacks of a process, even a stopped one, with its main thread first. Empty if it gives none within 3 s."""
    dump = b""
    with contextlib.suppress(OSError), open(path_or_descriptor, "rb") as file:
        start = file.seek(0, os.SEEK_END)
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as request:
            request.sendto(b"?", socket.MSG_DONTWAIT, _address(pid, number))
            dump = _await_dump(pid, file.fileno(), start, seconds=1)
        if not dump:
            os.kill(pid, number)
            dump = _await_dump(pid, file.fileno(), start, seconds=2)
    threads = re.findall(r"hread (0x\w+).*\n((?:  .*\n)+)", dump.decode(errors="replace"))
    return {
        f"thread {ident}": [_frame(*entry) for entry in re.findall(r'File "(.*)", line (\d+) in (.*)', lines)[::-1]]
        for ident, lines in reversed(threads)
        if "File" in lines and _answer_dump_requests.__name__ not in lines and STANDING_BY not in lines
    }


def _await_dump(pid: int, descriptor: int, start: int, seconds: int) -> bytes:
    with contextlib.suppress(ProcessLookupError):  # The request may have woken it, and it has ended.
        os.kill(pid, signal.SIGCONT)
    dump = b""
    for _ in range(10 * seconds):
        time.sleep(0.1)
        dump, before = os.pread(descriptor, 1 << 20, start), dump
        if dump and dump == before:
            break
    return dump


def format_stacks(stacks: Stacks) -> str:
    return "".join(f"{name}:\n" + "".join(f"  {frame}\n" for frame in stack) for name, stack in stacks.items())


def _frame(path: str, line: int | str | None, function: str, code: str | None = None) -> Frame:
    return Frame(path.rpartition(f"site-packages{os.sep}")[2], int(line or 0), function, code or "")

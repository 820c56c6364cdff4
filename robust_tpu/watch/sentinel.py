"""The last resort's own process: it ends its parent when a stall could not be raised there in time.

A timer inside the parent would go off when a suspended job is resumed. This process can see that its parent is
stopped, and does not count that time. It runs as `python -I -S sentinel.py`, so it has only the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any

TICK_SECONDS = 0.2
CAUSE = "native code does not return, or holds the GIL"
ADVICE = "See the stacks. Watchdog.call and guard can raise out of native code, unless it holds the GIL."


def is_stopped(pid: int) -> bool:
    if sys.platform == "linux":
        with open(f"/proc/{pid}/stat", "rb") as stat:
            state = stat.read().rpartition(b")")[2]
    else:
        state = subprocess.check_output(["ps", "-o", "state=", "-p", str(pid)])
    return state.strip()[:1] in (b"T", b"t")


def wait_for_overdue(parent: int) -> dict[str, Any] | None:
    """Follow the watchdogs' messages on standard input. Returns the first that is overdue, or None at their end."""
    armed: dict[int, dict[str, Any]] = {}
    unread = b""
    while os.getppid() == parent:
        started = time.monotonic()
        if select.select([0], [], [], TICK_SECONDS)[0]:
            received = os.read(0, 1 << 16)
            if not received:
                break
            *lines, unread = (unread + received).split(b"\n")
            armed.update((message["watchdog"], message) for message in map(json.loads, lines))
        elif not is_stopped(parent):
            for message in armed.values():
                message["idle"] += min(time.monotonic() - started, 2 * TICK_SECONDS)
        for message in armed.values():
            if message["idle"] > message["deadline"] + message["grace"]:
                return message
    return None


def read_stacks(parent: int, dump_signal: int, dump_file: int) -> str:
    os.kill(parent, dump_signal)
    time.sleep(0.3)
    return os.pread(dump_file, 1 << 20, 0).decode(errors="replace")


def explain(message: dict[str, Any], stacks: str) -> None:
    print(
        f"robust_tpu: no progress for {message['idle']:.0f} s in phase '{message['phase']}' "
        f"(last step: {message['step']}), and no StallError could be raised: {CAUSE}. Ending the process.\n{stacks}",
        file=sys.stderr,
        flush=True,
    )


def save_report(message: dict[str, Any], stacks: str, blank: dict[str, Any]) -> None:
    threads = [block.splitlines() for block in stacks.split("\n\n") if block.strip()]
    report = {
        **blank,
        "phase": message["phase"],
        "idle_seconds": message["idle"],
        "deadline_seconds": message["deadline"],
        "cause": CAUSE,
        "advice": ADVICE,
        "last_step": message["step"],
        "stacks": {lines[0].split(" (")[0]: [line.strip() for line in reversed(lines[1:])] for lines in threads},
        "path": message["report_path"],
    }
    os.makedirs(os.path.dirname(report["path"]), exist_ok=True)
    with open(report["path"], "w") as file:
        json.dump(report, file, indent=2)


def end(parent: int, exit_queue: int) -> None:
    if exit_queue >= 0:
        from_c_library("mq_send")(exit_queue, b"x", ctypes.c_size_t(1), 0)
        time.sleep(1)
    if os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)


def from_c_library(name: str) -> Any:
    """A message-queue function: in libc since glibc 2.34, and in librt before."""
    return getattr(ctypes.CDLL(None), name, None) or getattr(ctypes.CDLL("librt.so.1"), name)


def main(parent: int, dump_signal: int, dump_file: int, exit_queue: int, blank_report: dict[str, Any]) -> None:
    message = wait_for_overdue(parent)
    if message is None:
        return
    # Even a full pipe or a dead disk must not keep the parent alive.
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    signal.alarm(5)
    try:
        stacks = read_stacks(parent, dump_signal, dump_file)
        with contextlib.suppress(OSError):
            explain(message, stacks)
        if message["report_path"]:
            save_report(message, stacks, blank_report)
    finally:
        signal.alarm(0)
        end(parent, exit_queue)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

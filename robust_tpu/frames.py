"""The one way to read other threads' frames.

On Python 3.11, reading them allocates, which can start a garbage collection. Inside `sys._current_frames` that can
deadlock the whole interpreter (CPython's gh-106883), so the collector is off meanwhile.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
import traceback
from types import FrameType

_lock = threading.RLock()  # Or one reader could turn the collector on under another.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def read_frames(only: int | None = None) -> dict[int, list[tuple[FrameType, int]]]:
    """By thread id, the frames and line numbers of every thread, or of `only` one. The innermost comes first."""
    with _lock:
        collecting = gc.isenabled()
        try:
            gc.disable()
            return {
                ident: list(traceback.walk_stack(innermost))
                for ident, innermost in sys._current_frames().items()  # noqa: TID251
                if only in (None, ident)
            }
        finally:
            if collecting:
                gc.enable()

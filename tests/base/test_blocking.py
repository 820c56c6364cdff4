import signal
import threading
import time

import pytest

from robust_tpu import StallError
from robust_tpu.base.blocking import POLL_SECONDS, call_with_deadline


def test_a_call_in_time_gives_its_result_or_its_error():
    assert call_with_deadline(lambda: 7, 60, phase="add") == 7
    with pytest.raises(ZeroDivisionError):
        call_with_deadline(lambda: 1 / 0, 60, phase="divide")


def test_a_late_call_raises_with_its_stack():
    release = threading.Event()

    def waiting_here():
        release.wait()

    with pytest.raises(StallError, match=r"(?s)phase 'wait'.*in waiting_here"):
        call_with_deadline(waiting_here, 0.2, phase="wait")
    release.set()


def test_a_signal_handler_that_outlasts_a_poll_does_not_end_the_polling():
    release = threading.Event()

    def signal_and_block():
        for _ in range(3):
            time.sleep(POLL_SECONDS / 3)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGWINCH)
        release.wait(20)

    before = signal.signal(signal.SIGWINCH, lambda *_: time.sleep(2 * POLL_SECONDS))
    try:
        with pytest.raises(StallError):
            call_with_deadline(signal_and_block, 2, phase="wait")
    finally:
        release.set()
        signal.signal(signal.SIGWINCH, before)

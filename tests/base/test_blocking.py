import threading

import pytest

from robust_tpu import StallError
from robust_tpu.blocking import call_with_deadline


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

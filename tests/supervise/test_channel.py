import contextlib
import os
import signal
import sys

import psutil

from robust_tpu.supervise.channel import Channel
from robust_tpu.watch.options import Options
from tests.support import processes

ENDS_ON_ANY_SIGNAL = """
import ctypes
def stuck():
    ctypes.PyDLL(None).pause()
print("ready", flush=True)
stuck()
"""


def test_the_stacks_of_a_process_that_ends_right_after_giving_them_are_kept(monkeypatch):
    with contextlib.closing(Channel(Options())) as channel:
        env = {**os.environ, **channel.environment()}
        with processes.started(sys.executable, "-c", ENDS_ON_ANY_SIGNAL, env=env) as child:
            child.stdout.readline()
            processes.wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING)
            kill = os.kill

            def kill_and_see_it_end(pid, number):
                kill(pid, number)
                if number != signal.SIGCONT:
                    child.wait(60)

            monkeypatch.setattr(os, "kill", kill_and_see_it_end)
            # On its way out it may answer a second time, with the threads that it has by then.
            assert "stuck" in [stack[-1].function for stack in channel.read_stacks(child.pid).values()]

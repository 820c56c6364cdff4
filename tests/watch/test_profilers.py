"""A stall is raised on a thread that has a profile or trace function, as under cProfile, coverage or a debugger."""

from tests.support import processes

SCRIPT = """
import cProfile, sys, threading, time, robust_tpu
from robust_tpu.watch import interrupt
def trace(frame, event, argument):
    return trace
def profiled(function):
    sys.setprofile(trace)
    function()
def traced(function):
    sys.settrace(trace)
    function()
def train():
    try:
        with robust_tpu.Watchdog(startup_timeout=0.2, grace=20):
            while True:
                time.sleep(0.01)
    except robust_tpu.StallError:
        print("caught")
def withdraw():
    over = threading.Event()
    waiting = threading.Thread(target=over.wait)
    waiting.start()
    interrupt.withdraw(waiting.ident)
    over.set()
    print("withdrawn")
for runner in (cProfile.Profile().runcall, profiled, traced):
    for function in (train, withdraw):
        thread = threading.Thread(target=runner, args=[function])
        thread.start()
        thread.join()
"""


def test_a_stall_is_raised_or_withdrawn_and_the_thread_goes_on():
    result = processes.python("-c", SCRIPT, timeout=60)
    assert result.stdout.split() == ["caught", "withdrawn"] * 3, result.stderr

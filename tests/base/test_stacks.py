import gc
import sys
import threading
import weakref

import pytest

from robust_tpu.base.stacks import PARENT_SIGNAL, read_frames, request_dump, thread_stacks
from tests.support import processes

# Each round makes a collection fall due one allocation later, until it falls inside the reading.
COLLECTING = """
import gc, threading, time
from robust_tpu.base.stacks import thread_stacks

for threshold in range(1, 100):
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    gc.collect()
    gc.set_threshold(threshold)
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    stacks = thread_stacks()
print(len(stacks))
"""

FORKING = """
import gc, os, sys, threading
from robust_tpu.base.stacks import read_frames

def keep_reading():
    while True:
        read_frames()

sys.setswitchinterval(1e-5)
threading.Thread(target=keep_reading, daemon=True).start()
for _ in range(50):
    if os.fork() == 0:
        os._exit(0 if read_frames() and gc.isenabled() else 1)
    print(os.wait()[1], end="", flush=True)
"""


def test_a_garbage_collection_cannot_deadlock_the_reading_of_stacks():
    assert processes.python("-c", COLLECTING, timeout=60).stdout == "100\n"


def test_a_child_forked_during_a_reading_can_read_and_collect():
    assert processes.python("-c", FORKING, timeout=60).stdout == "0" * 50


@pytest.mark.parametrize("collecting", [True, False])
def test_the_collector_is_left_as_it_was(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        read_frames()
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


def test_a_stack_runs_from_the_outermost_frame_to_the_innermost():
    stack = next(iter(thread_stacks(threading.get_ident()).values()))
    caller = next(number for number, frame in enumerate(stack) if "stack = next(iter(" in frame.code)
    assert stack[caller + 1].function == "thread_stacks"


SERVING = """
import ctypes, signal, sys, threading, time
from robust_tpu.base import stacks

def dive(depth):
    return depth and dive(depth - 1)

def busy():
    while True:
        dive(40)

stacks.serve_dumps(stacks.PARENT_SIGNAL, sys.argv[1])
if sys.argv[2] == "busy":
    signal.signal(stacks.PARENT_SIGNAL, signal.SIG_DFL)  # The unsafe way would now end the process.
    threading.Thread(target=busy, daemon=True).start()
print("serving", flush=True)
(time if sys.argv[2] == "busy" else ctypes.PyDLL(None)).sleep(600)
"""


@pytest.mark.parametrize(("state", "threads"), [("busy", 2), ("holding the GIL", 1)])
def test_another_process_gives_its_stacks_and_gets_the_signal_only_if_it_holds_the_gil(tmp_path, state, threads):
    with processes.started(sys.executable, "-c", SERVING, tmp_path / "dumps", state) as process:
        process.stdout.readline()
        dump = request_dump(process.pid, PARENT_SIGNAL, str(tmp_path / "dumps"))
        assert [stack[0].function for stack in dump.values()] == ["<module>", "_bootstrap"][:threads]
        assert state != "busy" or process.poll() is None


def test_reading_the_stacks_keeps_no_other_threads_variables_alive():
    """They may be a device's arrays, or a buffer whose collection crashes Python 3.12.1."""

    def work(variable):
        done.wait()

    done, variable = threading.Event(), {1}
    reference = weakref.ref(variable)
    thread = threading.Thread(target=work, args=[variable])
    del variable
    gc.disable()
    try:
        thread.start()
        processes.wait_until(
            lambda: "work" in [frame.function for stack in thread_stacks().values() for frame in stack]
        )
        done.set()
        thread.join()
        assert reference() is None
    finally:
        done.set()
        gc.enable()

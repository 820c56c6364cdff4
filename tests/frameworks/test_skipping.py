"""A resume that skips old batches is left alone, and a loop that only spins is not."""

import itertools
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from robust_tpu.watch.skipping import CounterTracker, integers_in

from . import scripts

DUE_AT = 1000
# Each loop's source, and whether it counts towards an end. `look()` reads the integers on its stack.
LOOPS = {
    "continue": ("for step in count():\n if step < start: look()\n else: break", True),
    "constant": ("for step in range(40): look()", True),
    "option": ("for step in count():\n if step >= args.start: break\n look()", True),
    "saved state": ("step = 0\nwhile step < state['step']:\n step += 1\n look()", True),
    "islice": ("def read():\n for n in count(): yield look()\nnext(islice(read(), start, None))", True),
    "endless": ("for step in count(): look()", False),
    "too far": ("for step in range(5000): look()", False),
    "blocked": ("step = start - 1\nwhile True: look()", False),
    "round and round": ("while start:\n for shard in range(2): look()", False),
}


class Enough(Exception):
    pass


@pytest.mark.parametrize("shape", LOOPS)
def test_only_a_loop_that_counts_towards_an_end_is_advancing(shape):
    tracker = CounterTracker()
    verdicts = []

    def look():
        frames = [frame for frame in (sys._getframe(1), sys._getframe(2)) if frame.f_code.co_filename == "<string>"]
        counter = tracker.update(integers_in(frames), now=len(verdicts), due_at=DUE_AT)
        verdicts.append(counter is not None)
        if len(verdicts) == 20:
            raise Enough

    source, is_advancing = LOOPS[shape]
    names = {"start": 40, "args": SimpleNamespace(start=40), "state": {"step": np.int64(40)}}
    with pytest.raises(Enough):
        exec(source, {"look": look, **names, **vars(itertools)})
    assert verdicts == [False] * 2 + [is_advancing] * 18


def test_looking_keeps_no_array_alive():
    def train():
        weights = np.ones(1)
        old = weakref.ref(weights)
        integers_in([sys._getframe()])
        weights = None
        return old()

    assert train() is None


SKIP = """
def batches(blocks_at):
    for number in range(10**6):
        if number == blocks_at:
            print('"blocks"', flush=True)
            time.sleep(3600)
        time.sleep(0.05)
        yield number
def resume(start, blocks_at=None):
    for step, batch in enumerate(batches(blocks_at)):
        if step >= start:
            return robust_tpu.beat(step)
"""


@pytest.mark.stacks("current")
def test_the_implicit_watchdog_warns_once_and_still_sees_blocked_input(tmp_path):
    code = "from robust_tpu.watch.implicit import watchdog\nwatchdog.arm()\noutcome(resume, 150, blocks_at=110)"
    result = scripts.run(tmp_path, SKIP + code + "\n", "step_timeout=1, startup_timeout=5")
    assert result.stderr.count("skipping old batches") == 1, result.stderr
    assert result.outcomes == ["blocks", "input in script"]


@pytest.mark.stacks("current")
def test_the_supervisor_waits_for_a_script_that_has_made_no_call(job):
    result = job.run(job.python(SKIP + "resume(200)"), "--startup-timeout", 9, "--max-restarts", 0)
    assert (result.returncode, result.stderr.count("skipping old batches")) == (0, 1), result.stderr

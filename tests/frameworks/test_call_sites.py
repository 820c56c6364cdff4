"""Which loop makes the calls, in each Python's bytecode."""

import contextlib
import itertools
import queue
import sys
import textwrap
import threading

import pytest

from robust_tpu.watch.implicit import places
from robust_tpu.watch.implicit.bytecode import is_unconditional, loops_in
from robust_tpu.watch.implicit.call_sites import StepLoops
from robust_tpu.watch.implicit.counters import CallCounters

SHAPES = {
    "for": "for i in range(5):\n call()\n look(i >= 2)\nlook(False)",
    "while": "i = 0\nwhile i < 5:\n i += 1\n call()\n if i == 4: continue\n look(i >= 3)\nlook(False)",
    "endless": "i = 0\nwhile True:\n call()\n i += 1\n if i == 5: break\n look(i >= 3)\nlook(False)",
    "ends in if": "for i in range(5):\n call()\n if i > 2:\n  look(True)\nlook(False)",
    "helper": "def step(): call()\nfor i in range(5):\n step()\nlook(False)\nfor i in range(5):\n look(False)",
    "epochs": "for _ in range(4):\n for i in range(5):\n  call()\n look(False)",
    "epochs that call": "for _ in range(5):\n call()\n for i in range(5):\n  call()\n call()\n look(False)",
    "short epochs": "for _ in range(5):\n call()\n for i in range(2):\n  call(True)\n look(False)",
    "skipped folds": "for n in range(6):\n call()\n if n < 4: continue\n for i in 0, 1: call(True)\n look(False)",
    "hooks": "for n in range(9):\n call()\n for hook in [0]:\n  call(True)\n look(n >= 2)",
    "micro-batches": "for n in range(5):\n for i in range(8):\n  call()\n call(True)\n look(n >= 2)",
    "a few metrics": "for n in range(5):\n call()\n for i in range(3):\n  call()\n look(n >= 2)",
    "evaluates": "for n in range(9):\n call()\n if n % 4 == 0:\n  for i in range(9): call()\n if n > 3: look(True)",
    "with": "with suppress():\n for i in range(5):\n  call()\nlook(False)\ncall()\ncall()\ncall()\nlook(False)",
    "try": "try: pass\nexcept OSError: pass\nfor i in range(5):\n try: call()\n except OSError: pass\nlook(False)",
    "generator": "def data():\n while True:\n  call()\n  yield\nfor i, _ in zip(range(5), data()):\n look(i >= 2)",
    "one long iteration": "def init():\n call(); call(); call()\n tuple(call() for _ in range(5))\n"
    "for _ in range(2):\n init()\n look(False)",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_only_the_innermost_loop_that_has_repeated_a_call_is_a_step_loop(shape):
    loops, seen, numbers = StepLoops(), [], itertools.count(1)

    def call(is_step=False):
        noted = loops.note_call(sys._getframe(1), next(numbers))
        if is_step:
            loops.note_report(noted, new_steps=1)

    def look(expected):
        seen.append((expected, any(loop in loops.found for loop in loops.around([sys._getframe(1)]))))

    exec(SHAPES[shape], {"call": call, "look": look, "suppress": contextlib.suppress})
    assert seen
    assert [actual for _, actual in seen] == [expected for expected, _ in seen]


BODIES = {
    "plain": "look(True)",
    "if": "if i: look(False)\nlook(True)",
    "if at the end": "look(True)\nif i: look(False)",
    "else": "if i: pass\nelse: look(False)",
    "and": "i and look(False)",
    "leaves early": "look(True)\nif i == 1: LEAVE\nlook(False)",
    "conditional argument": "look(True if i else True)",
    "with": "with suppress(): look(True)\nlook(True)",
    "try": "try: look(True); 1 / i\nexcept ZeroDivisionError: pass\nlook(True)",
    "after a check": "if i > 9: raise ValueError\nlook(True)",
    "inner loop": "for _ in range(i): look(False)\nlook(True)",
}
HEADS = {
    "def f(i):": "return",
    "for i in range(3):": "continue",
    "i = -1\nwhile i < 2:\n i += 1": "continue",
    "i = -1\nwhile True:\n i += 1\n if i == 3: break": "continue",
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("head", HEADS)
def test_the_code_shows_which_lines_every_turn_passes(head, body):
    seen, is_function = [], head.startswith("def")

    def look(expected):
        frame = sys._getframe(1)
        loop = None if is_function else max(loops_in(frame.f_code), key=lambda loop: loop.end - loop.start)
        seen.append((expected, is_unconditional(frame.f_code, frame.f_lasti, loop)))

    source = f"{head}\n{textwrap.indent(BODIES[body].replace('LEAVE', HEADS[head]), ' ')}"
    exec(source + "\nf(0), f(1), f(2)" * is_function, {"look": look, "suppress": contextlib.suppress})
    assert seen
    assert [actual for _, actual in seen] == [expected for expected, _ in seen]


def test_a_thread_may_leave_its_loop_while_it_is_being_located(monkeypatch):
    counters = CallCounters()
    stock_around = counters.loops.around
    may_go_on = threading.Semaphore(0)
    paused_frames = queue.Queue()

    def pause():
        paused_frames.put(sys._getframe(1))
        may_go_on.acquire(timeout=30)

    def train():
        for number in range(1, 6):
            counters.loops.note_call(sys._getframe(), number)
            if number == 5:
                pause()
        pause()

    def let_it_leave_once_seen(frames):
        loops = stock_around(frames)
        if loops:
            may_go_on.release()
            paused_frames.get(timeout=30)
        return loops

    thread = threading.Thread(target=train, daemon=True)
    thread.start()
    frame = paused_frames.get(timeout=30)
    monkeypatch.setattr(counters.loops, "around", let_it_leave_once_seen)
    try:
        assert places.locate([frame], counters).is_step
    finally:
        may_go_on.release()
        thread.join()

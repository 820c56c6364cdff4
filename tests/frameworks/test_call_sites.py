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
from robust_tpu.watch.implicit.counters import CallCounters
from robust_tpu.watch.implicit.step_loops import StepLoops

# `call()` stands for a compiled function, and `call(True)` for one that also reports a step.
# `look(expected)` checks whether its caller is in a step loop.
SHAPES = {
    "for": """
        for i in range(5):
            call()
            look(i >= 2)
        look(False)
    """,
    "while": """
        i = 0
        while i < 5:
            i += 1
            call()
            if i == 4:
                continue
            look(i >= 3)
        look(False)
    """,
    "endless": """
        i = 0
        while True:
            call()
            i += 1
            if i == 5:
                break
            look(i >= 3)
        look(False)
    """,
    "ends in if": """
        for i in range(5):
            call()
            if i > 2:
                look(True)
        look(False)
    """,
    "helper": """
        def step():
            call()
        for i in range(5):
            step()
        look(False)
        for i in range(5):
            look(False)
    """,
    "epochs": """
        for _ in range(4):
            for i in range(5):
                call()
            look(False)
    """,
    "epochs that call": """
        for _ in range(5):
            call()
            for i in range(5):
                call()
            call()
            look(False)
    """,
    "short epochs": """
        for _ in range(5):
            call()
            for i in range(2):
                call(True)
            look(False)
    """,
    "skipped folds": """
        for n in range(6):
            call()
            if n < 4:
                continue
            for i in 0, 1:
                call(True)
            look(False)
    """,
    "hooks": """
        for n in range(9):
            call()
            for hook in [0]:
                call(True)
            look(n >= 2)
    """,
    "micro-batches": """
        for n in range(5):
            for i in range(8):
                call()
            call(True)
            look(n >= 2)
    """,
    "a few metrics": """
        for n in range(5):
            call()
            for i in range(3):
                call()
            look(n >= 2)
    """,
    "evaluates": """
        for n in range(9):
            call()
            if n % 4 == 0:
                for i in range(9):
                    call()
            if n > 3:
                look(True)
    """,
    "with": """
        with suppress():
            for i in range(5):
                call()
        look(False)
        call()
        call()
        call()
        look(False)
    """,
    "try": """
        try:
            pass
        except OSError:
            pass
        for i in range(5):
            try:
                call()
            except OSError:
                pass
        look(False)
    """,
    "generator": """
        def data():
            while True:
                call()
                yield
        for i, _ in zip(range(5), data()):
            look(i >= 2)
    """,
    "one long iteration": """
        def init():
            call()
            call()
            call()
            tuple(call() for _ in range(5))
        for _ in range(2):
            init()
            look(False)
    """,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_only_the_innermost_loop_that_has_repeated_a_call_is_a_step_loop(shape):
    loops = StepLoops()
    numbers = itertools.count(1)
    seen = []

    def call(is_step=False):
        noted = loops.note_call(sys._getframe(1), next(numbers))
        if is_step:
            loops.note_report(noted, new_steps=1)

    def look(expected):
        is_in_step_loop = any(loop in loops.step_loops for loop in loops.around([sys._getframe(1)]))
        seen.append((expected, is_in_step_loop))

    exec(textwrap.dedent(SHAPES[shape]), {"call": call, "look": look, "suppress": contextlib.suppress})
    assert seen
    assert [actual for _, actual in seen] == [expected for expected, _ in seen]


# Each body runs with `i` from 0 to 2. `look(expected)` checks whether its call is unconditional.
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
# What goes above a body, and the statement that replaces its LEAVE.
HEADS = {
    "def f(i):": "return",
    "for i in range(3):": "continue",
    "i = -1\nwhile i < 2:\n i += 1": "continue",
    "i = -1\nwhile True:\n i += 1\n if i == 3: break": "continue",
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("head", HEADS)
def test_the_code_shows_which_lines_every_iteration_passes(head, body):
    is_function = head.startswith("def")
    seen = []

    def look(expected):
        frame = sys._getframe(1)
        outer_loop = None
        if not is_function:
            outer_loop = max(loops_in(frame.f_code), key=lambda loop: loop.end - loop.start)
        seen.append((expected, is_unconditional(frame.f_code, frame.f_lasti, outer_loop)))

    statements = BODIES[body].replace("LEAVE", HEADS[head])
    source = head + "\n" + textwrap.indent(statements, " ")
    if is_function:
        source += "\nf(0), f(1), f(2)"
    exec(source, {"look": look, "suppress": contextlib.suppress})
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

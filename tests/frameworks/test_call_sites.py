"""Which loop makes the calls, in each Python's bytecode."""

import contextlib
import sys

import pytest

from robust_tpu.adapters.implicit.call_sites import StepLoops

SHAPES = {
    "for": "for i in range(5):\n call()\n look(i >= 2)\nlook(False)",
    "while": "i = 0\nwhile i < 5:\n i += 1\n call()\n if i == 4: continue\n look(i >= 3)\nlook(False)",
    "endless": "i = 0\nwhile True:\n call()\n i += 1\n if i == 5: break\n look(i >= 3)\nlook(False)",
    "ends in if": "for i in range(5):\n call()\n if i > 2:\n  look(True)\nlook(False)",
    "helper": "def step(): call()\nfor i in range(5):\n step()\nlook(False)\nfor i in range(5):\n look(False)",
    "epochs": "for _ in range(4):\n for i in range(5):\n  call()\n look(False)",
    "with": "with suppress():\n for i in range(5):\n  call()\nlook(False)\ncall()\ncall()\ncall()\nlook(False)",
    "try": "try: pass\nexcept OSError: pass\nfor i in range(5):\n try: call()\n except OSError: pass\nlook(False)",
    "generator": "def data():\n while True:\n  call()\n  yield\nfor i, _ in zip(range(5), data()):\n look(i >= 2)",
    "one long iteration": "def init():\n call(); call(); call()\n tuple(call() for _ in range(5))\n"
    "for _ in range(2):\n init()\n look(False)",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_only_the_innermost_loop_that_has_repeated_a_call_is_a_step_loop(shape):
    loops, seen = StepLoops(), []

    def look(expected):
        seen.append((expected, bool(loops.found.intersection(loops.around([sys._getframe(1)])))))

    exec(
        SHAPES[shape],
        {"call": lambda: loops.note_call(sys._getframe(1)), "look": look, "suppress": contextlib.suppress},
    )
    assert seen
    assert [actual for _, actual in seen] == [expected for expected, _ in seen]

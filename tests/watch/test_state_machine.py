"""The real Monitor on a fake clock, with fake thread ids, through seeded sequences of all that a program can do.

The model knows only the manual's rules. It keeps within them for a while, and then gets stuck in some way.
"""

import contextlib
import itertools
import math
import random
import threading
from types import SimpleNamespace

import pytest

from robust_tpu import StallError
from robust_tpu.watch import escalation, monitor
from robust_tpu.watch.escalation import MAX_STALLS
from robust_tpu.watch.options import Options
from tests.support import monitors

pytestmark = pytest.mark.stacks("estimator")

SEQUENCES = 10_000
STEP, STARTUP, LONG = 2, 4, 5  # Timeouts, in ticks.
MAIN, HELPERS = 1, (2, 3)
# Steps that take their whole timeout stretch it; to triple it at most, they stay within the first one.
LONGEST = 3 * STEP
# Background phases and the run's own can each use up an allowance and a timeout, and new names have 16 allowances.
BOUND = (2 * 4 + 1) * LONGEST + 2 * 16


class Program:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.now, self.thread, self.debugging, self.ended = 0.0, MAIN, False, False

    def start(self):
        self.core = monitor.Monitor(Options(STEP, STARTUP, grace=1))
        self.steps, self.open, self.background = 0, [], {}
        self.renew(STARTUP)

    def renew(self, timeout):
        self.timeout, self.left, self.used = timeout, timeout, {}
        for phase in self.open:
            phase.left = phase.timeout or timeout

    def stalls(self, seconds=1):
        """Let time pass, and swallow the error if there is one."""
        self.now += seconds
        self.core._tick()
        try:
            self.core.check()
        except StallError:
            return True
        return False

    @contextlib.contextmanager
    def on(self, thread):
        self.thread = thread
        yield
        self.thread = MAIN

    def opened(self, name, timeout):
        block = self.core.phase(name, timeout)
        block.__enter__()
        return SimpleNamespace(
            name=name, timeout=timeout, left=timeout or self.timeout, close=lambda: block.__exit__(None, None, None)
        )

    def pass_time(self, seconds=1):
        for phase in self.background.values():
            phase.left -= 1
        assert not self.stalls(seconds)

    # The moves of a healthy program.

    def work(self):
        """One second, or a suspension, which counts as one."""
        phase = self.open[-1] if self.open else self
        name, timeout = (phase.name, phase.timeout or self.timeout) if self.open else ("", math.inf)
        is_step_time = not self.open or phase.timeout is None
        if phase.left < 1 or self.used.get(name, 0) >= 3 * timeout or self.used.get("step", 0) >= self.timeout:
            return self.beat()
        phase.left -= 1
        self.used[name] = self.used.get(name, 0) + 1
        self.used["step"] = self.used.get("step", 0) + is_step_time
        return self.pass_time(self.chance.choice([1, 1, 1, 5000]))

    def beat(self):
        self.steps += 1
        self.core.beat(self.chance.choice([self.steps, None]))
        self.renew(STEP)
        for phase in self.background.values():
            phase.left = min(phase.left, STARTUP)

    def enter(self):
        self.open.append(self.opened(*self.chance.choice([("input", None), ("save", LONG), ("wait", math.inf)])))

    def leave(self):
        if self.open:
            self.open.pop().close()

    def helper_enters_or_leaves(self):
        thread = self.chance.choice(HELPERS)
        with self.on(thread):
            if thread in self.background:
                self.background.pop(thread).close()
            else:
                self.background[thread] = self.opened(f"helper {self.now}", self.chance.choice([1, LONG, math.inf]))

    def wait_for_a_helper(self):
        while any(phase.left > 0 for phase in self.background.values()) and self.chance.random() < 0.8:
            self.pass_time()

    def pause(self):
        self.core.pause()
        assert not any(self.stalls() for _ in range(STARTUP + 1))
        self.core.resume()

    def debug(self):
        self.beat()
        self.debugging = True
        for _ in range(LONGEST + 1):
            self.pass_time()
        self.debugging = False
        self.beat()

    def swallow_a_stall_and_go_on(self):
        self.get_stuck()
        assert any(self.stalls() for _ in range(BOUND))
        for phase in self.background.values():
            phase.left = 0
        self.renew(STEP)
        self.beat()

    # The ways to be stuck. Each is a generator that is advanced once a second.

    def get_stuck(self):
        """A phase with no deadline is healthy forever, unless it is a helper's and a step has passed it."""
        while any(phase.timeout == math.inf for phase in self.open):
            self.leave()
        if any(phase.left == math.inf for phase in self.background.values()):
            self.beat()

    def blocked(self):
        yield from itertools.repeat(None)

    def repeating_a_step(self):
        self.core.beat(-1)
        while True:
            yield self.core.beat(-1)

    def retrying(self):
        while True:
            with self.core.phase("input", None):
                yield

    def retrying_under_new_names(self):
        for number in itertools.count():
            with self.core.phase(f"try {number}", None), self.core.phase("fetch", 1):
                yield

    def beside_a_busy_helper(self):
        while True:
            with self.on(4):
                phase = self.opened("upload", STEP)
            yield
            phase.close()

    def between_pauses(self):
        while True:
            self.core.pause()
            self.now += 1
            self.core.clock()
            self.core.resume()
            yield


MOVES = {"work": 10, "beat": 3, "enter": 4, "leave": 4, "helper_enters_or_leaves": 3, "wait_for_a_helper": 2}
MOVES.update(pause=0.5, debug=0.3, swallow_a_stall_and_go_on=0.3)
HANGS = "blocked repeating_a_step retrying retrying_under_new_names beside_a_busy_helper between_pauses"


@pytest.fixture
def current(monkeypatch):
    """Cuts the Monitor off from real time, threads, signals and files. `current.program` stands in for them."""
    current = SimpleNamespace(program=None)
    monitors.use_virtual_time(monkeypatch, lambda: current.program.now)
    threads = {**vars(threading), "get_ident": lambda: current.program.thread}
    monkeypatch.setattr(monitor, "threading", SimpleNamespace(**threads))
    monkeypatch.setattr(monitor.diagnosis, "is_debugging", lambda: current.program.debugging)
    monkeypatch.setattr(escalation, "exit_at_once", lambda code: setattr(current.program, "ended", True))
    monkeypatch.delattr("sys.last_value", raising=False)
    silenced = "Monitor._publish Pace.log_if_due reporting.start reporting.finish escalation.log_later"
    for name in [*silenced.split(), "interrupt.interrupt", "interrupt.withdraw", "interrupt.prepare_this_thread"]:
        monkeypatch.setattr(f"robust_tpu.watch.monitor.{name}", lambda *_: None)
    return current


def test_no_healthy_sequence_stalls_and_every_stuck_one_does_in_bounded_time(current):
    for seed in range(SEQUENCES):
        program = current.program = Program(seed)
        program.start()
        for move in program.chance.choices(list(MOVES), MOVES.values(), k=program.chance.randrange(40)):
            getattr(program, move)()
        assert not program.ended, seed
        program.get_stuck()
        hang = getattr(program, program.chance.choice(HANGS.split()))()
        swallows = seed % 10 == 0
        for _ in range(MAX_STALLS if swallows else 1):
            assert any(program.stalls() for _ in itertools.islice(hang, BOUND)), seed
        assert program.ended == swallows, seed
        program.core.stop()
        escalation.streak.clear()

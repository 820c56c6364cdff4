"""The share of a month that goes into steps that are kept: under the supervisor, and under a restart loop.

Both meet the same faults at the same moments. The supervisor's state, judge, policy and journal are the product's, and
so is the pacer that tells the trainer when to save.
"""

import dataclasses
import json
import math
import random
import signal
from typing import NamedTuple

from robust_tpu.model_dir import journal, layouts
from robust_tpu.model_dir.layouts import Saved
from robust_tpu.supervise import attempt_records, events, policy
from robust_tpu.supervise.extra_saves import SaveRequests
from robust_tpu.supervise.state import Start
from robust_tpu.watch.save_plan import Pacer

from .attempt import VirtualAttempt, make_settings
from .jobs import DAY, HOUR, MINUTE, MONTH
from .world import STALL

PREEMPTION = "preemption"
NOTICE = "notice"
HANG = "hang"
CRASH = "crash"
PAUSE = "pause"
RECOMMENDED = {"step_timeout": "auto", "save_every": "auto", "save_on_notice": True}
LOOP_WATCHDOG = 15 * MINUTE
_STEPS_IN_FULL = 40  # Each of an attempt's first steps sends a heartbeat.
_STEPS_A_HEARTBEAT = 25  # After those, only one step in so many does.
_MANY_HEARTBEATS = 1000


@dataclasses.dataclass(frozen=True)
class Scenario:
    """Times are seconds. The defaults are those of calm spot TPUs."""

    preemption_every: float = 16 * HOUR
    hang_every: float = DAY
    crash_every: float = 16 * HOUR
    pause_every: float = math.inf  # A step that is slow but healthy, as when the storage hiccups.
    pause: float = 3 * MINUTE
    notice: float = 30  # Half of the preemptions give it.
    without_a_machine: float = 11 * MINUTE
    start: float = 7 * MINUTE  # Reaching the devices, restoring and compiling.
    step: float = 10
    save: float = 40  # A save holds up the steps for this long.
    own_interval: float = HOUR
    length: float = MONTH

    @property
    def own_steps(self):
        return round(self.own_interval / self.step)


class Fault(NamedTuple):
    at: float
    kind: str


def draw_faults(scenario, seed):
    means = {
        PREEMPTION: 2 * scenario.preemption_every,
        NOTICE: 2 * scenario.preemption_every,
        HANG: scenario.hang_every,
        CRASH: scenario.crash_every,
        PAUSE: scenario.pause_every,
    }
    faults = []
    for kind, mean in means.items():
        chance = random.Random(f"{kind} {seed}")
        at = 0.0
        while mean < math.inf and at < scenario.length:
            at += chance.expovariate(1 / mean)
            faults.append(Fault(at, kind))
    return sorted(faults)


class _Ended(Exception):
    """The current attempt is over."""


class RestartLoop:
    """A loop that restarts at once, and ends any hang after 15 minutes. The script saves only at its own interval."""

    def __init__(self, scenario, faults):
        self.scenario = scenario
        self.now = 0.0
        self.step = self.saved_step = 0
        self._faults = [Fault(math.inf, CRASH), *reversed(faults)]  # The next fault is last.
        self._machine_goes_at = math.inf

    def share_kept(self):
        while self.now < self.scenario.length:
            self.step = self.saved_step
            while self._faults[-1].at < self.now:
                self._faults.pop()
            self.begin()
            try:
                self._train()
            except _Ended:
                self._restart()
        return self.step * self.scenario.step / self.scenario.length

    def begin(self):
        """An attempt begins."""

    def offer(self):
        """Whether to save after this step."""
        return self.step % self.scenario.own_steps == 0

    def save(self):
        self.work("checkpoint", self.scenario.save)
        self.saved_step = self.step

    def block(self, phase, seconds):
        """Nothing advances for so long, unless something ends the attempt."""
        self.idle(min(seconds, LOOP_WATCHDOG))
        if seconds > LOOP_WATCHDOG:
            raise _Ended

    def give_notice(self):
        raise _Ended

    def end(self, has_machine):
        """An attempt has ended. Without a machine, it was preempted."""

    def work(self, phase, seconds):
        """Spend that long in the phase, and meet the faults that come meanwhile."""
        while self._faults[-1].at < min(self.now + seconds, self._machine_goes_at):
            fault = self._faults.pop()
            done = max(fault.at - self.now, 0)
            self.now += done
            seconds -= done
            self._meet(fault.kind, phase)
        self._advance(seconds)

    def idle(self, seconds):
        """Spend that long in a hang, which only a preemption ends."""
        while self._faults[-1].at < self.now + seconds:
            fault = self._faults.pop()
            if fault.kind in (PREEMPTION, NOTICE):
                notice = self.scenario.notice if fault.kind == NOTICE else 0
                self._machine_goes_at = fault.at + notice
                break
        self._advance(seconds)

    def _advance(self, seconds):
        self.now = min(self.now + seconds, self._machine_goes_at)
        if self.now == self._machine_goes_at:
            raise _Ended

    def _train(self):
        self.work("startup", self.scenario.start)
        while self.now < self.scenario.length:
            self.work("step", self.scenario.step)
            self.step += 1
            if self.offer():
                self.save()

    def _meet(self, kind, phase):
        if kind == NOTICE:
            self._machine_goes_at = self.now + self.scenario.notice
            self.give_notice()
        elif kind == PREEMPTION:
            self._machine_goes_at = self.now
        elif kind == CRASH:
            raise _Ended
        elif kind == PAUSE:
            self.block(phase, self.scenario.pause)
        else:
            self.block(phase, math.inf)

    def _restart(self):
        has_machine = self._machine_goes_at == math.inf
        self.end(has_machine)
        if not has_machine:
            self.now = self._machine_goes_at + self.scenario.without_a_machine
            self._machine_goes_at = math.inf


class Supervised(RestartLoop):
    """The job under the supervisor. A preemption takes the supervisor too, and the next goes on from the journal."""

    def __init__(self, scenario, faults, flags=RECOMMENDED):
        super().__init__(scenario, faults)
        self.settings = make_settings(**{"startup_timeout": 1800, "checkpoint_timeout": 1800, **flags})
        self.attempts = []
        self._checkpoints = {}

    def begin(self):
        past = journal.Past(list(self.attempts), None)
        start = Start("run", len(self.attempts) + 1, past, dict(self._checkpoints), self.now)
        self._attempt = VirtualAttempt(self.settings, start)
        self._began = self.now
        self._first = self.step
        self._requests = SaveRequests(self._attempt.state, self.settings)
        self._pacer = Pacer()
        self._beat("startup")

    def offer(self):
        saves_anyway = super().offer()
        is_due = self._pacer.offer(self.step, self.now, saves_anyway)
        saves = is_due or saves_anyway
        is_heard = self.step - self._first < _STEPS_IN_FULL or self.step % _STEPS_A_HEARTBEAT == 0
        if is_heard or saves or self._attempt.state.term_at is not None:
            self._beat("step")
        return saves

    def save(self):
        self._beat("checkpoint", is_next=True)
        super().save()
        self._beat("step", is_next=True)
        saved = Saved(str(self.step), self.step, layouts.STEP, self.now)
        self._checkpoints["/#"] = saved
        self._attempt.save(saved)

    def block(self, phase, seconds):
        """The command's own watchdog has the fixed deadlines."""
        began = self.now
        deadline = self._deadline(phase)
        self._beat(phase)
        while self.now - began < seconds:
            self.idle(min(deadline / 200, seconds))
            if self.now - began > deadline:
                self._attempt.at(self.now - self._began).beat(failure=STALL, phase=None).exit(75)
                raise _Ended
            self._beat(phase, is_next=True, idle=self.now - began)
        self._beat(phase, is_next=True)

    def give_notice(self):
        self._attempt.at(self.now - self._began).send(events.Signalled(signal.SIGTERM))
        self._follow_supervisor()

    def end(self, has_machine):
        attempt = self._attempt.at(self.now - self._began)
        if has_machine and attempt.ending is None:
            attempt.exit(-signal.SIGSEGV)
        if attempt.ending is None:
            record = attempt_records.so_far(attempt.state, self.settings, attempt.now)
        else:
            record = attempt_records.with_notice(attempt.record(), self.settings)
        stored = json.loads(json.dumps(record.to_record()))
        self.attempts += journal.past_of(self.settings.job, [stored]).attempts
        if has_machine:
            self._back_off()

    def _back_off(self):
        limits = {"max_restarts": self.settings.max_restarts, "backoff": self.settings.backoff}
        decision = policy.decide(self.attempts, **limits, jitter=0.5)
        if decision.restart:
            self.now += decision.delay
        else:  # A job that is given up on loses the rest of the month.
            self.now = self.scenario.length
            self.step = self.saved_step

    def _beat(self, phase, is_next=False, idle=0.0):
        """Unless it `is_next`, the heartbeats since the last one are left out, which its count shows."""
        deadline = self._deadline(phase)
        heartbeats = 1 if is_next or self._is_early() else _MANY_HEARTBEATS
        steps = {}
        if phase != "startup":
            steps = {"first_step": self._first, "step": self.step}
        self._attempt.at(self.now - self._began).beat(
            active=heartbeats,
            phase=phase,
            idle=idle,
            deadline=deadline,
            seconds_left=deadline - idle,
            learns=self.settings.options.learns_deadlines,
            saving=self._pacer.state,
            **steps,
        )
        self._follow_supervisor()

    def _deadline(self, phase):
        options = self.settings.options
        return options.step_timeout if phase == "step" else options.slow_timeout

    def _is_early(self):
        return 0 < self.step - self._first < _STEPS_IN_FULL

    def _follow_supervisor(self):
        if self._attempt.ending is not None:
            raise _Ended
        self._pacer.follow(self._requests.revise_orders(self._attempt.now))


def compare(scenario, seed):
    """The shares that the restart loop and the supervisor keep."""
    faults = draw_faults(scenario, seed)
    return RestartLoop(scenario, faults).share_kept(), Supervised(scenario, faults).share_kept()

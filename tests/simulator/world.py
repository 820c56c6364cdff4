"""A job's life under its supervisors: each attempt is acted out, and the product decides what follows it."""

import dataclasses
import itertools
import json
import math
import random

from robust_tpu.base.messages import ErrorKind, Failure
from robust_tpu.model_dir import journal, layouts
from robust_tpu.model_dir.attempts import Outcome
from robust_tpu.model_dir.event_files import Curve
from robust_tpu.model_dir.folder import Change
from robust_tpu.model_dir.layouts import Saved
from robust_tpu.supervise import attempt_records, outcomes, policy
from robust_tpu.supervise.state import Start

from . import jobs
from .attempt import VirtualAttempt, make_settings
from .jobs import DAY, HEARTBEATS, MINUTE, TENSORBOARD

STEP_TIMEOUT = 600
STARTUP_TIMEOUT = 1800
WITHOUT_A_MACHINE = 11 * MINUTE
STALL = Failure("waiting for input, in phase 'step'", ErrorKind.TRANSIENT, "StallError in load, line 3", 75, "input")
ERRORS = {
    "error": Failure("RuntimeError: the device halted", ErrorKind.UNCLASSIFIED, "RuntimeError in train, line 9"),
    "bug": Failure("KeyError: 'label'", ErrorKind.UNCLASSIFIED, "KeyError in load, line 4"),
    "network error": Failure("ConnectionResetError", ErrorKind.TRANSIENT, "ConnectionResetError in load, line 2"),
}
SCRIPT_ENDS = {
    **{fault: {"code": 1, "failure": failure} for fault, failure in ERRORS.items()},
    "dead thread": {"code": 0, "setback": ERRORS["error"]._replace(place="RuntimeError in learn, line 5")},
    "failed save": {"code": 0, "unsaved": "the save of model/last failed: OSError"},
    "early exit": {"code": 0},
}


@dataclasses.dataclass
class Result:
    last: object = None  # The last attempt.
    reason: str = ""  # Why the job was given up on.
    saved_step: int = 0
    seconds: float = 0.0
    attempts: int = 0
    defect_met: int = 0  # By this many attempts.
    healthy_attempts_ended: int = 0
    hangs_missed: int = 0


class World:
    """One job, with its model folder and its journal, from the first attempt to the last."""

    def __init__(self, job, seed):
        self.job = job
        self.result = Result()
        self.chance = random.Random(seed)
        self.checkpoints = {}
        self._journal = []  # As the folder holds it.
        self._settings = _settings_for(job)

    def run(self):
        """A launcher starts another supervisor whenever one is lost."""
        while not self._supervise():
            self.result.seconds += WITHOUT_A_MACHINE
        return self.result

    def _supervise(self):
        """Act out one supervisor's run. Returns True if the job has ended, and False if the supervisor was lost."""
        result = self.result
        run = f"run {self.result.attempts}"
        past = journal.past_of(self._settings.job, self._journal)
        for number in itertools.count(1):
            start = Start(run, number, past, dict(self.checkpoints), started_at=result.seconds)
            attempt = Trainer(self, VirtualAttempt(self._settings, start)).run()
            result.attempts += 1
            result.seconds += attempt.now
            if attempt.ending is None:
                self._write(attempt_records.so_far(attempt.state, self._settings, attempt.now).to_record())
                return False
            record, decision = self._conclude(attempt, past.attempts)
            self._write(dataclasses.replace(record, final=policy.is_final(record, decision)).to_record())
            past = past.followed_by([record])
            result.last = record
            result.reason = decision.reason
            result.seconds += decision.delay
            if not decision.restart:
                break
        return True

    def _conclude(self, attempt, earlier):
        settings = self._settings
        record = attempt.record()
        if record.outcome == Outcome.FINISHED and settings.until_step is not None:
            record = attempt.record(outcomes.of_shortfall([*earlier, record], settings.until_step))
        history = [*earlier, record]
        decision = policy.decide(
            history, max_restarts=settings.max_restarts, backoff=settings.backoff, jitter=self.chance.random()
        )
        return record, decision

    def _write(self, record):
        self._journal.append(json.loads(json.dumps(record)))


def _settings_for(job):
    """The flags that a user would choose for the job."""
    save_interval = job.save_every * job.step_seconds
    startup_timeout = STARTUP_TIMEOUT
    if job.tells != HEARTBEATS:  # The first sign of life is the first checkpoint.
        startup_timeout += save_interval
    until_step = job.steps if job.has_target else None
    return make_settings(STEP_TIMEOUT, startup_timeout, checkpoint_timeout=2 * save_interval, until_step=until_step)


class Trainer:
    """Acts out one attempt. It sends a heartbeat only where something changes."""

    def __init__(self, world, attempt):
        self._world = world
        self._job = world.job
        self._attempt = attempt
        resumes = self._job.defect is None or self._job.defect.resumes
        self._first = world.result.saved_step if resumes else 0
        self._step = self._first
        self._has_stepped = False

    def run(self):
        job = self._job
        attempt = self._attempt
        result = self._world.result
        seconds, fault = job.next_random_fault(self._world.chance)
        if job.seconds_until_defect(self._first) < seconds:
            seconds = job.seconds_until_defect(self._first)
            fault = job.defect.fault
            result.defect_met += 1
        if self._time_of(job.steps) <= seconds:
            seconds = self._time_of(job.steps)
            fault = "finish"
        self._train(seconds)
        if attempt.ending is not None:
            result.healthy_attempts_ended += 1
            return attempt
        self._meet(fault)
        if fault == "notice" and self._has_stepped and job.tells != HEARTBEATS:
            result.defect_met = 0  # The job saved a higher step, and nothing shows that the defect is still ahead.
        if attempt.ending is None and fault != "lost supervisor":
            result.hangs_missed += 1
        return attempt

    def _time_of(self, step):
        return self._job.startup_seconds + (step - self._first) * self._job.step_seconds

    def _train(self, seconds):
        job = self._job
        attempt = self._attempt
        self._beat(phase="startup", seconds_left=STARTUP_TIMEOUT)
        if seconds >= job.startup_seconds:
            last = self._first + int((seconds - job.startup_seconds) / job.step_seconds + 1e-6)
            self._reach(self._first)
            next_save = (self._first // job.save_every + 1) * job.save_every
            for step in range(next_save, last + 1, job.save_every):
                self._reach(step)
                self._save()
            self._reach(last)
        self._pass_time(seconds)
        idle = 0 if self._has_stepped else seconds
        self._beat(idle=idle)
        self._let_another_run_save()
        attempt.wait(0)

    def _reach(self, step):
        self._pass_time(self._time_of(step))
        self._step = step
        self._has_stepped = True
        self._beat(phase="step", seconds_left=STEP_TIMEOUT, first_step=self._first, step=step)

    def _pass_time(self, now):
        """The heartbeats in between are left out, so only a job that has none is judged in the meantime."""
        if self._job.tells == HEARTBEATS:
            self._attempt.at(now)
        else:
            self._attempt.wait(now - self._attempt.now, tick=math.inf)

    def _beat(self, **fields):
        if self._job.tells == HEARTBEATS:
            self._attempt.beat(**fields)

    def _save(self):
        world = self._world
        step = self._step
        world.result.saved_step = step
        written = world.result.seconds + self._attempt.now
        if self._job.checkpoints == jobs.NUMBERED:
            name = f"own/{step}"
            saved = {"own/#": Saved(name, step, layouts.STEP, written)}
        elif self._job.checkpoints == jobs.REWRITTEN:
            name = "last.ckpt"
            saved = {"/last.ckpt": Saved(name, written=written)}
        else:
            name = f"{written}/blob"
            saved = {}
        curves = []
        if self._job.tells == TENSORBOARD:
            curves.append(Curve("events", "loss", self._first + 1, step, None))
        world.checkpoints.update(saved)
        self._attempt.send(Change(saved, name, curves))
        self._let_another_run_save()

    def _let_another_run_save(self):
        """The other run saves every ten minutes, and is far ahead."""
        world = self._world
        attempt = self._attempt
        saves = int((world.result.seconds + attempt.now) / (10 * MINUTE))
        step = 10 * self._job.steps + 100_000 * saves
        saved = Saved(f"other/{step}", step, layouts.STEP, saves)
        if self._job.shares_the_folder and saved != world.checkpoints.get("other/#"):
            world.checkpoints["other/#"] = saved
            attempt.save(saved, "other/#")

    def _meet(self, fault):
        attempt = self._attempt
        if fault in SCRIPT_ENDS:
            self._end_script(**SCRIPT_ENDS[fault])
        elif fault == "kill":
            attempt.exit(-9)
        elif fault == "freeze" or (fault == "hang" and self._job.tells != HEARTBEATS):
            attempt.wait(DAY, tick=MINUTE)
        elif fault == "hang":
            self._stall()
            self._end_script(75, failure=STALL)
        elif fault == "caught stall":
            self._stall()
            self._end_script(0)
        elif fault == "notice":
            attempt.beat(notice="the command got SIGTERM")
            self._save_and_exit()
        elif fault == "finish":
            self._save_and_exit()

    def _stall(self):
        attempt = self._attempt.at(self._attempt.now + STEP_TIMEOUT)
        attempt.beat(seconds_left=0, idle=STEP_TIMEOUT, stall=STALL.error, cause=STALL.cause, stalls=1, setback=STALL)
        attempt.beat(stall=None)

    def _save_and_exit(self):
        if self._has_stepped and self._step > self._world.result.saved_step:
            self._save()
        self._end_script(0)

    def _end_script(self, code, **fields):
        self._attempt.beat(phase=None, held_by="an exit handler", status=code, **fields)
        self._attempt.exit(code)

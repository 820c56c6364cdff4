"""A job's life under its supervisors: each attempt is acted out, and the product decides what follows it."""

import dataclasses
import json
import math
import random

from robust_tpu.base.messages import ErrorKind, Failure
from robust_tpu.model_dir import journal, layouts
from robust_tpu.model_dir.attempts import Outcome
from robust_tpu.model_dir.folder import Change
from robust_tpu.model_dir.layouts import Saved
from robust_tpu.model_dir.summaries import Curve
from robust_tpu.supervise import attempt_records, outcomes, policy
from robust_tpu.supervise.state import Start

from . import jobs
from .attempt import VirtualAttempt, make_settings
from .jobs import DAY, HEARTBEATS, MINUTE, TENSORBOARD

STEP_TIMEOUT = 600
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
    def __init__(self, job, seed):
        self.job, self.result = job, Result()
        self.chance = random.Random(seed)
        self.checkpoints = {}
        self._journal = []  # As the folder holds it.
        interval = job.save_every * job.step_seconds
        self._settings = make_settings(
            step_timeout=STEP_TIMEOUT,
            startup_timeout=1800 if job.tells == HEARTBEATS else 1800 + interval,
            checkpoint_timeout=2 * interval,
            until_step=job.steps if job.has_target else None,
        )

    def run(self):
        """A launcher starts another supervisor whenever one is lost."""
        while not self._supervise():
            self.result.seconds += WITHOUT_A_MACHINE
        return self.result

    def _supervise(self):
        """Whether the job has ended."""
        result, run = self.result, f"run {self.result.attempts}"
        past = journal.past_of(self._settings.job, self._journal)
        for number in range(1, 10**9):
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
            result.last, result.reason = record, decision.reason
            result.seconds += decision.delay
            if not decision.restart:
                break
        return True

    def _conclude(self, attempt, earlier):
        settings, record = self._settings, attempt.record()
        if record.outcome == Outcome.FINISHED and settings.until_step is not None:
            record = attempt.record(outcomes.of_shortfall([*earlier, record], settings.until_step))
        limits = {"max_restarts": settings.max_restarts, "backoff": settings.backoff}
        return record, policy.decide([*earlier, record], **limits, jitter=self.chance.random())

    def _write(self, record):
        self._journal.append(json.loads(json.dumps(record)))


class Trainer:
    """Acts out one attempt. It sends a heartbeat only where something changes."""

    def __init__(self, world, attempt):
        self._world, self._job, self._attempt = world, world.job, attempt
        resumes = self._job.defect is None or self._job.defect.resumes
        self._first = self._step = world.result.saved_step if resumes else 0
        self._has_stepped = False

    def run(self):
        job, attempt, result = self._job, self._attempt, self._world.result
        seconds, fault = job.next_random_fault(self._world.chance)
        if job.seconds_until_defect(self._first) < seconds:
            seconds, fault = job.seconds_until_defect(self._first), job.defect.fault
            result.defect_met += 1
        if self._time_of(job.steps) <= seconds:
            seconds, fault = self._time_of(job.steps), "finish"
        self._train(seconds)
        if attempt.ending is not None:
            result.healthy_attempts_ended += 1
            return attempt
        self._meet(fault)
        if fault == "notice" and self._has_stepped and job.tells != HEARTBEATS:
            result.defect_met = 0  # It has saved a higher step, and nothing shows that the defect is still ahead.
        if attempt.ending is None and fault != "lost supervisor":
            result.hangs_missed += 1
        return attempt

    def _time_of(self, step):
        return self._job.startup_seconds + (step - self._first) * self._job.step_seconds

    def _train(self, seconds):
        job, attempt = self._job, self._attempt
        self._beat(phase="startup", seconds_left=1800)
        if seconds >= job.startup_seconds:
            last = self._first + int((seconds - job.startup_seconds) / job.step_seconds + 1e-6)
            self._reach(self._first)
            for step in range((self._first // job.save_every + 1) * job.save_every, last + 1, job.save_every):
                self._reach(step)
                self._save()
            self._reach(last)
        self._pass_time(seconds)
        self._beat(idle=0 if self._has_stepped else seconds)
        self._let_another_run_save()
        attempt.wait(0)

    def _reach(self, step):
        self._pass_time(self._time_of(step))
        self._step, self._has_stepped = step, True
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
        world, step = self._world, self._step
        world.result.saved_step = step
        written = world.result.seconds + self._attempt.now
        saved = {
            jobs.NUMBERED: {"own/#": Saved(f"own/{step}", step, layouts.STEP, written)},
            jobs.REWRITTEN: {"/last.ckpt": Saved("last.ckpt", written=written)},
            jobs.UNRECOGNIZED: {},
        }[self._job.checkpoints]
        logs = self._job.tells == TENSORBOARD
        curves = [Curve("events", "loss", self._first + 1, step, None)] if logs else []
        world.checkpoints.update(saved)
        self._attempt.send(Change(saved, next((one.name for one in saved.values()), f"{written}/blob"), curves))
        self._let_another_run_save()

    def _let_another_run_save(self):
        """It saves every ten minutes, and is far ahead."""
        world, attempt = self._world, self._attempt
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

"""A supervisor of one host. The protocol is the product's own. Its command, and its I/O, are made up."""

import dataclasses
import functools
import math

from robust_tpu import ConfigError
from robust_tpu.model_dir import status
from robust_tpu.model_dir.attempts import Outcome
from robust_tpu.model_dir.status import HostStatus
from robust_tpu.supervise.pod import operations, pod_status
from robust_tpu.supervise.pod.arrival import Arrival
from robust_tpu.supervise.pod.context import Context
from robust_tpu.supervise.pod.member import Member
from robust_tpu.supervise.pod.pod_status import Verdict
from robust_tpu.supervise.pod.sync import Sync

from . import history
from .events import Process

MODEL_DIR = "gs://bucket/model"
TICK = 2.0
REFUSED = Verdict(Outcome.BAD_CONFIG, 78)
TAKEN_AWAY = Verdict(Outcome.INTERRUPTED, 143, what="SIGTERM")
_ENDINGS = {
    Outcome.FINISHED: {"exit_code": 0, "has_finished": True},
    Outcome.FAILED: {"exit_code": 1, "error_kind": "transient"},
    Outcome.STALLED: {"exit_code": 75},
    Outcome.INTERRUPTED: {"exit_code": 143},
}


@dataclasses.dataclass(eq=False)
class Trainer:
    """It goes on while its supervisor is frozen, and dies with it."""

    supervisor: "Supervisor"
    round: int
    last_step: int
    step: int = 0
    idle: float = 0.0
    outcome: str = None


class _Terminated(Exception):
    pass


class Supervisor(Process):
    def __init__(self, world, host, machine, job):
        super().__init__()
        self.host = host
        self.machine = machine
        self.job = job
        self.id = f"supervisor {len(world.supervisors)}"
        self.sync = None
        self.trainer = None
        self.verdict = None
        self.is_terminated = False
        self.wrote_at = -math.inf
        self.warnings = {}
        self._world = world
        self._context = Context(MODEL_DIR, history.PATIENCE, world.scheduler.clock, self._warn_once)
        self._member = None
        self._is_closed = False
        self._has_flushed = False

    def main(self):
        try:
            verdict = yield from self._take_part()
        except ConfigError:
            verdict = REFUSED
        except _Terminated:
            verdict = TAKEN_AWAY
        if self.sync is not None:
            yield from self._close(verdict)
        self.verdict = verdict

    def _warn_once(self, text, key=None):
        self.warnings.setdefault(key or text, text)

    def _take_part(self):
        plan = self._world.plan
        scheduler = self._world.scheduler
        own = HostStatus(self.host, plan.hosts, self.machine, supervisor=self.id, job=self.job, is_newcomer=True)
        found = yield from self._drive(Arrival(own, self._context).join())
        if isinstance(found, Verdict):
            return found
        self.sync = Sync(found, self._context, scheduler.clock)
        self._member = Member(self.sync, self._context, plan.max_restarts)
        scheduler.start(self._keep_polling(), self)
        return (yield from self._drive(self._member.run()))

    def _keep_polling(self):
        while not self._is_closed or (self.sync.has_pending_writes and not self._context.is_denied):
            yield self._context.timing.poll
            yield from self._drive(self.sync.poll())
        self._has_flushed = True

    def _close(self, verdict):
        self.sync.update(state=status.EXITED, outcome=verdict.outcome, exit_code=verdict.exit_code, cause=verdict.what)
        self._is_closed = True
        for _ in range(int(self._context.timing.silence)):
            if not self._has_flushed:
                yield 1

    def _drive(self, steps):
        resume = functools.partial(next, steps)
        while True:
            try:
                action = resume()
            except StopIteration as end:
                return end.value
            try:
                result = yield from self._perform(action)
                resume = functools.partial(steps.send, result)
            except OSError as error:
                resume = functools.partial(steps.throw, error)

    def _perform(self, action):
        if isinstance(
            action, (operations.ListFiles, operations.ReadFiles, operations.ReplaceFile, operations.TouchFile)
        ):
            return (yield from self._world.folder.request(self.host, action))
        if isinstance(action, operations.TakeHostLock):
            return self._world.lock(self)
        if self.is_terminated:
            raise _Terminated
        if isinstance(action, operations.Run):
            yield from self._run()
        elif isinstance(action, operations.Decide):
            return (yield from self._decide(action.verdict))
        elif isinstance(action, operations.PrepareRound):
            yield from self._repair()
        elif not isinstance(action, operations.LogAttempt):
            yield TICK
        return None

    def _run(self):
        trainer = self.trainer = self._world.start_trainer(self)
        while trainer.outcome is None and not self._member.view.has_ended and not self.is_terminated:
            phase = "step" if trainer.step else "startup"
            self.sync.update(phase=phase, first_step=0, step=trainer.step, idle=trainer.idle, rate=1 / TICK)
            yield TICK
        if trainer.outcome:
            outcome = trainer.outcome
        elif self.is_terminated:
            outcome = Outcome.INTERRUPTED
        else:
            outcome = Outcome.STALLED
        self.sync.update(state=status.ENDING, outcome=outcome, bystander=not trainer.outcome, **_ENDINGS[outcome])
        yield self._world.chance.uniform(0, TICK)
        self._world.end_trainer(trainer)

    def _decide(self, verdict):
        if verdict.outcome == Outcome.FINISHED:
            return verdict
        yield from self._repair()
        return dataclasses.replace(verdict, restart=True, delay=TICK)

    def _repair(self):
        """Checking takes time. The last look at the pod and the move take none."""
        world = self._world
        if not world.is_checkpoint_cut:
            return
        world.reach("repair", self.host)
        yield 10
        pod = status.decode(pod_status.PodStatus, world.folder.read(status.POD_FILE))
        if pod is not None and pod.is_led_between_attempts(self.sync.own):
            world.set_checkpoint_aside()

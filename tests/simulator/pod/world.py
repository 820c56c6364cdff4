"""A pod with its launcher, trainers and faults, and the checks of what must never happen to it."""

import collections
import itertools
import json
import random

from robust_tpu.model_dir import status
from robust_tpu.model_dir.attempts import Outcome
from robust_tpu.supervise.pod import pod_status

from . import history
from .events import Scheduler
from .folder import Folder
from .host import MODEL_DIR, TICK, Supervisor, Trainer

TWO_TRAINERS = "two trainers on a host"
DISAGREEMENT = "hosts disagree on the verdict"
FALSE_SUCCESS = "a false success"
LOST_CHECKPOINT = "a lost checkpoint"
ENDLESS_WAIT = "a wait without end"
OVER_BUDGET = "more restarts than --max-restarts"
HARMED = "a second supervisor or an outage harmed a healthy pod"
RAN_AGAIN = "a finished command ran again after the loss of one host"
VIOLATIONS = (TWO_TRAINERS, DISAGREEMENT, FALSE_SUCCESS, LOST_CHECKPOINT, ENDLESS_WAIT, OVER_BUDGET, HARMED, RAN_AGAIN)
_HORIZON = 40 * history.PATIENCE
_SILENCE = status.Timing.of(MODEL_DIR).silence


def simulate(seed):
    world = World(history.plan(seed), seed)
    world.run()
    return world


class World:
    def __init__(self, plan, seed):
        self.plan = plan
        self.chance = random.Random(seed)
        self.scheduler = Scheduler()
        self.folder = Folder(self.scheduler, self.chance, _SILENCE, self._on_write)
        self.supervisors = []
        self.violations = set()
        self.struck = []  # The faults that have come.
        self.is_checkpoint_cut = False
        self._has_new_checkpoint = False  # It has the name of the checkpoint that was truncated.
        self._pending = list(plan.faults)
        self._trainers = []
        self._locks = {}
        self._machines = itertools.count()
        self._finished = collections.defaultdict(set)  # By job and round, the hosts whose trainers have.
        self._finished_jobs = set()
        self._restarts = collections.defaultdict(set)  # By run, the rounds after which a restart was counted.
        self._is_ticking = False

    def run(self):
        for host, at in enumerate(self.plan.starts):
            if at is not None:
                self._launch(host, self._new_machine(), self.plan.jobs, after=at)
        self.reach("any")
        if not self.scheduler.run(until=_HORIZON):
            self.violations.add(ENDLESS_WAIT)
        self._check_verdicts()

    # The launcher.

    def _new_machine(self):
        return f"machine {next(self._machines)}"

    def _launch(self, host, machine, jobs, after):
        """Run a supervisor for each of the jobs in turn, as long as they succeed."""

        def shell(supervisor):
            yield from supervisor.main()
            supervisor.is_alive = False
            if supervisor.verdict.exit_code == 0:
                self._check_success(supervisor.job)
                if jobs[1:] and not supervisor.is_terminated:
                    self._launch(host, machine, jobs[1:], after=self.chance.uniform(0.2, 1))

        def start():
            supervisor = Supervisor(self, host, machine, jobs[0])
            self.supervisors.append(supervisor)
            self.scheduler.start(shell(supervisor), supervisor)

        self.scheduler.call(start, after)

    def lock(self, supervisor):
        holder = self._locks.get(supervisor.machine)
        if holder is not None and holder.is_alive and holder is not supervisor:
            return None
        self._locks[supervisor.machine] = supervisor
        return supervisor.machine

    # The faults.

    def reach(self, moment, host=None):
        """Set off the faults that wait for this moment."""
        for fault in [one for one in self._pending if one.moment == moment]:
            if host is None or fault.host in (None, host):
                self._pending.remove(fault)
                self.scheduler.call(lambda fault=fault: self._strike(fault), fault.delay)

    def _strike(self, fault):
        self.struck.append(fault)
        if fault.kind in history.STORAGE_FAULTS:
            self.folder.faults.append((fault, self.scheduler.now + fault.seconds))
        elif fault.kind == history.WIPE:
            self._wipe()
        else:
            latest = {one.host: one for one in self.supervisors if fault.host in (None, one.host)}
            for supervisor in latest.values():
                self._strike_host(supervisor, fault)

    def _wipe(self):
        """Empty the status folder, as a script might while it runs."""
        pod = status.decode(pod_status.PodStatus, self.folder.read(status.POD_FILE))
        if pod is not None and pod.stage == pod_status.RUNNING:
            self.folder.files.clear()

    def _strike_host(self, supervisor, fault):
        """A launcher runs all of a host's commands again, even if the host had exited."""
        if fault.kind == history.CRASH:
            self._crash(supervisor.trainer)
            return
        if fault.kind in (history.FREEZE, history.REPLACE):
            supervisor.frozen_until = self.scheduler.now + fault.seconds
        elif fault.kind == history.KILL:
            supervisor.is_alive = False
            self.end_trainer(supervisor.trainer)
        elif fault.kind == history.TERM:
            supervisor.is_terminated = True
        if fault.kind != history.FREEZE:
            machine = self._new_machine() if fault.elsewhere else supervisor.machine
            after = fault.seconds if fault.kind in (history.KILL, history.TERM) else 0
            self._launch(supervisor.host, machine, self.plan.jobs, after=after + self.chance.random())

    def _crash(self, trainer):
        if trainer in self._trainers and trainer.outcome is None:
            trainer.outcome = Outcome.FAILED
            self.is_checkpoint_cut = True
            self._has_new_checkpoint = False

    def _on_write(self, name, content):
        if not content:
            return
        fields = json.loads(content)
        if name == status.POD_FILE:
            self._on_pod(fields)
            return
        writer = self.supervisors[int(fields["supervisor"].split()[1])]
        writer.wrote_at = self.scheduler.now
        self.reach(fields["state"], fields["host"])
        if fields["has_finished"]:
            self.reach("finished", fields["host"])

    def _on_pod(self, pod):
        self.reach(pod["stage"])
        if pod["stage"] == pod_status.RECOVERING and pod["verdict"]["outcome"] != Outcome.INTERRUPTED:
            self._restarts[pod["run"]].add(pod["round"])
            if len(self._restarts[pod["run"]]) > self.plan.max_restarts:
                self.violations.add(OVER_BUDGET)
        if pod["stage"] == pod_status.DONE and pod["verdict"]["outcome"] == Outcome.FINISHED:
            self._finished_jobs.update(job for job, number in self._finished if number == pod["round"])

    # The trainers.

    def start_trainer(self, supervisor):
        for other in self._trainers:
            if other.supervisor.host == supervisor.host and not self._is_written_off(other.supervisor, supervisor):
                self.violations.add(TWO_TRAINERS)
        if supervisor.job in self._finished_jobs and len(self._hosts_struck()) == 1:
            self.violations.add(RAN_AGAIN)
        trainer = Trainer(supervisor, supervisor.sync.own.round, last_step=self.chance.choice([8, 8, 8, 20]))
        self._trainers.append(trainer)
        if not self._is_ticking:
            self._is_ticking = True
            self.scheduler.start(self._train())
        return trainer

    def end_trainer(self, trainer):
        if trainer in self._trainers:
            self._trainers.remove(trainer)

    def set_checkpoint_aside(self):
        if self._has_new_checkpoint:
            self.violations.add(LOST_CHECKPOINT)
        self.is_checkpoint_cut = False

    def _train(self):
        while self._trainers:
            yield TICK
            working = [trainer for trainer in self._trainers if trainer.outcome is None]
            present = collections.defaultdict(set)
            for trainer in working:
                present[trainer.supervisor.job, trainer.round].add(trainer.supervisor.host)
            for trainer in working:
                key = trainer.supervisor.job, trainer.round
                self._step(trainer, has_all=len(present[key] | self._finished[key]) == self.plan.hosts)
        self._is_ticking = False

    def _step(self, trainer, has_all):
        if self.plan.in_step and not has_all:
            trainer.idle += TICK
            if trainer.idle > history.STEP_TIMEOUT:
                trainer.outcome = Outcome.STALLED
            return
        trainer.step += 1
        trainer.idle = 0.0
        if has_all:
            self.is_checkpoint_cut = False
            self._has_new_checkpoint = True
        if trainer.step == trainer.last_step:
            trainer.outcome = Outcome.FINISHED
            self._finished[trainer.supervisor.job, trainer.round].add(trainer.supervisor.host)

    # The checks.

    def _is_written_off(self, old, new):
        """From another machine, a supervisor that has long been silent cannot be told from one that is gone."""
        return old.machine != new.machine and self.scheduler.now - old.wrote_at > _SILENCE

    def _hosts_struck(self):
        if any(fault.host is None or fault.kind == history.WIPE for fault in self.struck):
            return set(range(self.plan.hosts))
        return {fault.host for fault in self.struck}

    def _check_success(self, job):
        if not any(name == job and len(hosts) == self.plan.hosts for (name, _), hosts in self._finished.items()):
            self.violations.add(FALSE_SUCCESS)

    def _check_verdicts(self):
        outcomes = collections.defaultdict(set)
        for supervisor in self.supervisors:
            if supervisor.verdict and supervisor.sync and supervisor.sync.own.final:
                own = supervisor.sync.own
                outcomes[own.run, own.round].add((supervisor.verdict.outcome, supervisor.verdict.exit_code))
        if any(len(found) > 1 for found in outcomes.values()):
            self.violations.add(DISAGREEMENT)
        all_succeeded = all(one.verdict and one.verdict.exit_code == 0 for one in self.supervisors)
        if self.plan.is_harmless and (self._restarts or not all_succeeded):
            self.violations.add(HARMED)

"""How a supervisor takes its host's place in a pod, or finds that it must not.

The folder may hold a live supervisor of the same host, a lost one, a pod of another size, or a run that is over.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, NoReturn

from ...base import arguments, failures
from ...errors import EXIT_STALLED, RobustTPUError
from ...model_dir import status
from ...model_dir.attempts import Outcome
from ...model_dir.status import HostStatus
from ...units import format_seconds
from . import roster, shared
from .actions import Lock, Read, Replace, Steps, Touch, Wait
from .context import Context, FileWatch
from .culprit import GONE, Verdict
from .shared import PodStatus

FINISHED_BEFORE = "The pod has finished this command already, so it is not run again."
_DEAD_POD_SILENCES = 2  # By then, any of its hosts that is alive would have taken the lead.


class Place(NamedTuple):
    own: HostStatus
    content: bytes  # Of this host's file.
    pod: PodStatus


class Arrival:
    def __init__(self, own: HostStatus, context: Context) -> None:
        self._own, self._context, self._timing = own, context, context.timing
        self._has_met_twin = False
        self._objected_to: str | None = None
        self._last_seen: HostStatus | None = None  # A script may empty the folder.
        self._begin_watching()

    def wait(self) -> Steps[Place | Verdict]:
        """Gives this host's place, or else the verdict with which to exit at once."""
        while True:
            try:
                found = yield from self._poll()
                self._context.note_success()
            except Exception as error:
                found = self._after(error)
            if found is not None:
                return found
            yield Wait()

    def _begin_watching(self) -> None:
        self._host_file = FileWatch(self._context.poll_clock())
        self._pod_file = FileWatch(self._context.poll_clock())

    def _after(self, error: Exception) -> Verdict | None:
        if isinstance(error, RobustTPUError) and not failures.is_transient(error):
            raise error
        self._context.note_error(error)
        self._begin_watching()  # Other hosts may be unable to write too.
        if not self._context.has_failed_too_long():
            return None
        why = failures.why_it_failed(error)
        if self._context.is_denied:
            fix = "Name a folder that every host may write to. On GKE, the nodes' default storage scope is read-only."
            arguments.refuse("--model-dir", self._context.model_dir, f"cannot be written ({why})", fix)
        return Verdict(Outcome.STALLED, EXIT_STALLED, what=f"--model-dir does not answer ({why})")

    def _poll(self) -> Steps[Place | Verdict | None]:
        machine = yield Lock()
        host_content, pod_content = yield Read([self._own.file_name, status.POD_FILE])
        self._host_file.see(host_content)
        self._pod_file.see(pod_content)
        if max(self._host_file.still_for, self._pod_file.still_for) > 2 * self._timing.keepalive:
            yield Touch(f"probe-{self._own.host}")  # Silence means nothing while the folder takes no writes.
        before, pod = status.decode(HostStatus, host_content), status.decode(PodStatus, pod_content)
        if before and pod and before.supervisor == self._own.supervisor:  # The claim landed, despite its error.
            return Place(before, host_content, pod)
        is_other_size = pod is not None and pod.host_count != self._own.host_count
        if pod and is_other_size and self._may_be_running(pod):
            yield from self._object_to(pod)
            return None
        self._note_twin(before, is_locked=machine is None)
        if machine is None or self._may_be_alive(machine):
            return self._wait_for_twin(self._last_seen)
        if before and before.final and before.job == self._own.job and self._has_met_twin:
            return Verdict(str(before.outcome), before.exit_code or 0, what=before.cause)
        self._own = dataclasses.replace(self._own, machine=machine)
        if pod is None or is_other_size:
            return (yield from self._join_new_run(None, pod))
        if before is None or before.host_count != pod.host_count:
            return (yield from self._join_as_new(None, pod))
        return (yield from self._succeed(before, pod))

    def _may_be_running(self, pod: PodStatus) -> bool:
        """One that has ended since this host objected was alive."""
        return pod.run == self._objected_to if pod.stage == shared.DONE else not self._is_pod_dead()

    def _is_pod_dead(self) -> bool:
        return self._pod_file.still_for > _DEAD_POD_SILENCES * self._timing.silence

    def _object_to(self, pod: PodStatus) -> Steps[None]:
        """Tell a pod of another size, and refuse once that is known to be alive."""
        own = self._own
        if pod.run != self._objected_to:
            yield Touch(roster.objection_file(pod.run, own.host, own.host_count))
            self._objected_to = pod.run
        if self._pod_file.has_changed or pod.stage == shared.DONE:
            rule = f"disagrees with the live pod in --model-dir, whose host count is {pod.host_count}"
            self._refuse(rule, "Give every host the same count, and each pod a folder of its own.")
        self._context.warn_once(f"--model-dir holds a pod of {pod.host_count} hosts. Checking whether that is alive.")

    def _may_be_alive(self, machine: str) -> bool:
        """Whether this host's last supervisor may be. On this machine, the lock shows that it is not."""
        last = self._last_seen
        is_elsewhere = last is not None and last.state != status.EXITED and last.machine != machine
        return is_elsewhere and self._host_file.still_for <= self._timing.silence

    def _note_twin(self, before: HostStatus | None, is_locked: bool) -> None:
        self._last_seen = before or self._last_seen
        if before is not None and before.job == self._own.job:
            self._has_met_twin |= self._host_file.has_changed or (is_locked and before.state != status.EXITED)

    def _wait_for_twin(self, twin: HostStatus | None) -> Verdict | None:
        """As long as it runs this command, this supervisor stands by, and then exits as it has."""
        own, patience = self._own, max(self._context.patience, _DEAD_POD_SILENCES * self._timing.silence)
        runs_another = twin is not None and twin.job != own.job
        if twin and runs_another and own.job in twin.finished_jobs and self._host_file.has_changed:
            return self._finished_before()
        waited = self._context.clock() if runs_another else self._host_file.still_for
        if waited > patience:
            rule = f"is still taken after {format_seconds(patience)}, by another supervisor or what it has started"
            self._refuse(rule, "End that one. For a job that is not part of the pod, pass --host 0/1.")
        where = "" if twin is None else f", on {failures.printable(twin.hostname)}"
        self._context.warn_once(f"Another supervisor may be running host {own.host}{where}. Waiting for it to end.")
        return None

    def _succeed(self, before: HostStatus, pod: PodStatus) -> Steps[Place | Verdict | None]:
        """Take over from this host's last supervisor."""
        is_same_job = before.job == self._own.job
        if not self._is_replay(before, pod):
            is_over = pod.ending_of(before.round) is not None or before.run != pod.run
            if is_over or not _was_in_an_attempt(before, pod):
                return (yield from self._join_as_new(before, pod))
            return (yield from self._claim(self._heir_of(before), pod))
        if pod.stage == shared.DONE and self._pod_file.still_for <= self._timing.silence:
            return None  # The user may be starting all the hosts again.
        if is_same_job and not before.final and before.has_finished:
            self._finished_before()
            return (yield from self._claim(self._heir_of(before), pod))
        if pod.stage == shared.DONE or self._pod_file.has_changed:
            return self._finished_before()
        return (yield from self._join_new_run(before, pod)) if self._is_pod_dead() else None

    def _is_replay(self, before: HostStatus, pod: PodStatus) -> bool:
        """Whether a launcher repeats, for a host that it has lost, a command that the pod has finished."""
        ending = pod.ending_of(before.round)
        if self._own.job not in _finished_jobs(before, pod):
            return False
        if ending is None:
            return before.job != self._own.job or not pod.is_rerun
        if pod.is_rerun:
            return False
        return pod.stage != shared.DONE or (ending.outcome == Outcome.FINISHED and not before.final)

    def _finished_before(self) -> Verdict:
        self._context.warn_once(FINISHED_BEFORE)
        return Verdict()

    def _heir_of(self, before: HostStatus) -> HostStatus:
        """The status goes on describing the lost supervisor's attempt."""
        own = self._own
        has_finished = before.has_finished and before.job == own.job
        return dataclasses.replace(
            before,
            supervisor=own.supervisor,
            hostname=own.hostname,
            machine=own.machine,
            job=own.job,
            is_newcomer=True,
            final=False,
            state=status.ENDED,
            has_finished=has_finished,
            outcome=Outcome.FINISHED if has_finished else GONE,
        )

    def _join_as_new(self, before: HostStatus | None, pod: PodStatus) -> Steps[Place | None]:
        if pod.stage == shared.DONE or (pod.is_tentative and not self._has_run_it(before)):
            return (yield from self._join_new_run(before, pod))
        return (yield from self._claim(self._waiting(before, pod), pod))

    def _has_run_it(self, before: HostStatus | None) -> bool:
        return before is not None and self._own.job in (before.job, *before.finished_jobs)

    def _join_new_run(self, before: HostStatus | None, last: PodStatus | None) -> Steps[Place | None]:
        count = self._own.host_count
        pod = PodStatus(count) if last is None else last.successor(count, self._has_run_it(before))
        if not (yield Replace(status.POD_FILE, self._pod_file.content, status.encode(pod))):
            return None
        return (yield from self._claim(self._waiting(before, pod), pod))

    def _waiting(self, before: HostStatus | None, pod: PodStatus) -> HostStatus:
        finished_jobs = [] if before is None else _finished_jobs(before, pod)
        return dataclasses.replace(self._own, run=pod.run, round=pod.round, finished_jobs=finished_jobs)

    def _claim(self, own: HostStatus, pod: PodStatus) -> Steps[Place | None]:
        content = status.encode(own)
        is_claimed = yield Replace(own.file_name, self._host_file.content, content)
        return Place(own, content, pod) if is_claimed else None

    def _refuse(self, rule: str, fix: str) -> NoReturn:
        arguments.refuse("--host", f"{self._own.host}/{self._own.host_count}", rule, fix)


def _finished_jobs(before: HostStatus, pod: PodStatus) -> list[str]:
    jobs, ending = list(before.finished_jobs), pod.ending_of(before.round)
    if before.has_finished and ending is not None and ending.outcome == Outcome.FINISHED:
        jobs.append(before.job)
    return jobs[-shared.MOST_REMEMBERED :]


def _was_in_an_attempt(before: HostStatus, pod: PodStatus) -> bool:
    return before.state != status.WAITING and pod.position > shared.position(before.round, shared.GATHERING)

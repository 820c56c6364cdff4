"""How a supervisor that has just started takes its host's place in a pod, or finds that it must not.

The folder may hold a live supervisor of the same host, a lost one, a pod of another size, or a run that is over.
Throughout, `previous` is the status that the last supervisor of this host has written.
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
from . import roster
from .context import Context, FileWatch
from .culprit import GONE
from .operations import ReadFiles, ReplaceFile, Steps, TakeHostLock, TouchFile, Wait
from .pod_status import DONE, GATHERING, MAX_REMEMBERED, PodStatus, Position, Verdict

ALREADY_FINISHED = "The pod has finished this command already, so it is not run again."
_DEAD_POD_SILENCES = 2  # After this many times `Timing.silence`, any live host would have taken over as the leader.


class Place(NamedTuple):
    """What the folder holds once a supervisor has claimed its host's file."""

    own: HostStatus
    content: bytes  # `own`, as it is stored.
    pod: PodStatus


class Arrival:
    """Polls the folder until it has a Place or a Verdict. A method that returns None has left that to the next poll."""

    def __init__(self, own: HostStatus, context: Context) -> None:
        self._own = own
        self._context = context
        self._timing = context.timing
        self._has_seen_duplicate = False  # Another live supervisor has run this host with the same command.
        self._objected_run: str | None = None
        self._last_seen: HostStatus | None = None  # The latest `previous`, kept as a script may empty the folder.
        self._reset_file_watches()

    def join(self) -> Steps[Place | Verdict]:
        """Returns this host's place, or else the verdict with which to exit at once."""
        while True:
            try:
                result = yield from self._poll()
                self._context.note_success()
            except Exception as error:
                result = self._handle_error(error)
            if result is not None:
                return result
            yield Wait()

    def _reset_file_watches(self) -> None:
        self._host_file = FileWatch(self._context.new_poll_clock())
        self._pod_file = FileWatch(self._context.new_poll_clock())

    def _handle_error(self, error: Exception) -> Verdict | None:
        if isinstance(error, RobustTPUError) and not failures.is_transient(error):
            raise error
        self._context.note_error(error)
        self._reset_file_watches()  # Other hosts may be unable to write too.
        if not self._context.has_failed_too_long():
            return None
        why = failures.why_it_failed(error)
        if self._context.is_denied:
            fix = "Name a folder that every host may write to. On GKE, the nodes' default storage scope is read-only."
            arguments.refuse("--model-dir", self._context.model_dir, f"cannot be written ({why})", fix)
        return Verdict(Outcome.STALLED, EXIT_STALLED, what=f"--model-dir does not answer ({why})")

    def _poll(self) -> Steps[Place | Verdict | None]:
        machine = yield TakeHostLock()
        host_content, pod_content = yield ReadFiles([self._own.file_name, status.POD_FILE])
        self._host_file.observe(host_content)
        self._pod_file.observe(pod_content)
        if max(self._host_file.unchanged_for, self._pod_file.unchanged_for) > 2 * self._timing.keepalive:
            yield TouchFile(f"probe-{self._own.host}")  # Silence means nothing while the folder takes no writes.
        previous = status.decode(HostStatus, host_content)
        pod = status.decode(PodStatus, pod_content)

        if previous and pod and previous.supervisor == self._own.supervisor:
            return Place(previous, host_content, pod)  # An earlier claim landed, although its request failed.
        if pod and pod.host_count != self._own.host_count and self._may_be_running(pod):
            yield from self._object_to(pod)
            return None

        self._note_other_supervisor(previous, holds_lock=machine is None)
        if machine is None or self._may_be_alive_elsewhere(machine):
            return self._stand_by()
        if previous and self._has_duplicate_ended_job(previous):
            return Verdict(str(previous.outcome), previous.exit_code or 0, what=previous.cause)
        self._own = dataclasses.replace(self._own, machine=machine)
        return (yield from self._take_vacant_place(previous, pod))

    # A pod of another size.

    def _may_be_running(self, pod: PodStatus) -> bool:
        if pod.stage == DONE:
            return pod.run == self._objected_run  # It has ended since this host objected, so it was alive.
        return not self._is_pod_dead()

    def _is_pod_dead(self) -> bool:
        return self._pod_file.unchanged_for > _DEAD_POD_SILENCES * self._timing.silence

    def _object_to(self, pod: PodStatus) -> Steps[None]:
        """Tell the pod that the host counts differ, and raise a ConfigError once the pod is known to be alive."""
        if pod.run != self._objected_run:
            yield TouchFile(roster.objection_file(pod.run, self._own.host, self._own.host_count))
            self._objected_run = pod.run
        if self._pod_file.has_changed or pod.stage == DONE:
            rule = f"disagrees with the live pod in --model-dir, whose host count is {pod.host_count}"
            self._refuse_host(rule, "Give every host the same count, and each pod a folder of its own.")
        self._context.warn_once(f"--model-dir holds a pod of {pod.host_count} hosts. Checking whether that is alive.")

    # Another supervisor of this host.

    def _note_other_supervisor(self, previous: HostStatus | None, holds_lock: bool) -> None:
        if previous is None:
            return
        self._last_seen = previous
        is_alive = self._host_file.has_changed or (holds_lock and previous.state != status.EXITED)
        if is_alive and previous.job == self._own.job:
            self._has_seen_duplicate = True

    def _has_duplicate_ended_job(self, previous: HostStatus) -> bool:
        """Whether this supervisor has stood by for another that has seen the job end. Both then exit alike."""
        return self._has_seen_duplicate and previous.final and previous.job == self._own.job

    def _may_be_alive_elsewhere(self, machine: str) -> bool:
        """Whether this host's last supervisor may still run. On this machine, the free lock shows that it does not."""
        other = self._last_seen
        if other is None or other.state == status.EXITED or other.machine == machine:
            return False
        return self._host_file.unchanged_for <= self._timing.silence

    def _stand_by(self) -> Verdict | None:
        """Wait for the other supervisor. There is no time limit while it is alive and runs the same command."""
        other = self._last_seen
        if other is not None and other.job != self._own.job:
            if self._own.job in other.finished_jobs and self._host_file.has_changed:
                return self._report_already_finished()
            waited = self._context.clock()
        else:
            waited = self._host_file.unchanged_for

        patience = max(self._context.patience, _DEAD_POD_SILENCES * self._timing.silence)
        if waited > patience:
            rule = f"is still taken after {format_seconds(patience)}, by another supervisor or what it has started"
            self._refuse_host(rule, "End that one. For a job that is not part of the pod, pass --host 0/1.")
        warning = f"Another supervisor may be running host {self._own.host}"
        if other is not None:
            warning += f", on {failures.printable(other.hostname)}"
        self._context.warn_once(f"{warning}. Waiting for it to end.")
        return None

    # No other supervisor has this host's place.

    def _take_vacant_place(self, previous: HostStatus | None, pod: PodStatus | None) -> Steps[Place | Verdict | None]:
        if pod is None or pod.host_count != self._own.host_count:
            return (yield from self._begin_new_run(None, pod))
        if previous is None or previous.host_count != pod.host_count:
            return (yield from self._join_as_new(None, pod))
        if self._repeats_finished_job(previous, pod):
            return (yield from self._handle_repeated_job(previous, pod))
        if _was_lost_in_attempt(previous, pod):
            return (yield from self._claim(self._inherited_status(previous), pod))
        return (yield from self._join_as_new(previous, pod))

    def _repeats_finished_job(self, previous: HostStatus, pod: PodStatus) -> bool:
        """Whether the pod has finished this command, and a launcher only repeats it for a host that it has lost."""
        if self._own.job not in _finished_jobs(previous, pod):
            return False
        final_verdict = pod.final_verdict(previous.round)
        if final_verdict is None:
            is_rerun_of_this_job = pod.is_rerun and previous.job == self._own.job
            return not is_rerun_of_this_job
        if pod.is_rerun:
            return False
        if pod.stage != DONE:
            return True
        return final_verdict.outcome == Outcome.FINISHED and not previous.final

    def _handle_repeated_job(self, previous: HostStatus, pod: PodStatus) -> Steps[Place | Verdict | None]:
        if pod.stage == DONE and self._pod_file.unchanged_for <= self._timing.silence:
            return None  # The user may be starting all the hosts again.
        if previous.job == self._own.job and previous.has_finished and not previous.final:
            # The last supervisor was lost before it learned the verdict, so its attempt has yet to be logged.
            self._context.warn_once(ALREADY_FINISHED)
            return (yield from self._claim(self._inherited_status(previous), pod))
        if pod.stage == DONE or self._pod_file.has_changed:
            return self._report_already_finished()
        if self._is_pod_dead():
            return (yield from self._begin_new_run(previous, pod))
        return None

    def _report_already_finished(self) -> Verdict:
        self._context.warn_once(ALREADY_FINISHED)
        return Verdict()

    def _join_as_new(self, previous: HostStatus | None, pod: PodStatus) -> Steps[Place | None]:
        """Join with no attempt to carry on from."""
        if pod.stage == DONE or (pod.is_pending_rerun and not self._has_run_this_job(previous)):
            return (yield from self._begin_new_run(previous, pod))
        return (yield from self._claim(self._waiting_status(previous, pod), pod))

    def _begin_new_run(self, previous: HostStatus | None, last_pod: PodStatus | None) -> Steps[Place | None]:
        if last_pod is None:
            pod = PodStatus(self._own.host_count)
        else:
            pod = last_pod.next_run(self._own.host_count, is_rerun=self._has_run_this_job(previous))
        is_written = yield ReplaceFile(status.POD_FILE, self._pod_file.content, status.encode(pod))
        if not is_written:
            return None
        return (yield from self._claim(self._waiting_status(previous, pod), pod))

    def _has_run_this_job(self, previous: HostStatus | None) -> bool:
        return previous is not None and self._own.job in (previous.job, *previous.finished_jobs)

    def _waiting_status(self, previous: HostStatus | None, pod: PodStatus) -> HostStatus:
        finished_jobs = _finished_jobs(previous, pod)
        return dataclasses.replace(self._own, run=pod.run, round=pod.round, finished_jobs=finished_jobs)

    def _inherited_status(self, previous: HostStatus) -> HostStatus:
        """A status of this supervisor that goes on describing the lost supervisor's attempt."""
        has_finished = previous.has_finished and previous.job == self._own.job
        outcome = Outcome.FINISHED if has_finished else GONE
        return dataclasses.replace(
            previous,
            supervisor=self._own.supervisor,
            hostname=self._own.hostname,
            machine=self._own.machine,
            job=self._own.job,
            is_newcomer=True,
            final=False,
            state=status.ENDED,
            has_finished=has_finished,
            outcome=outcome,
        )

    def _claim(self, own: HostStatus, pod: PodStatus) -> Steps[Place | None]:
        """Write this host's file, unless another supervisor has written it since the last read."""
        content = status.encode(own)
        is_written = yield ReplaceFile(own.file_name, self._host_file.content, content)
        if not is_written:
            return None
        return Place(own, content, pod)

    def _refuse_host(self, rule: str, fix: str) -> NoReturn:
        arguments.refuse("--host", f"{self._own.host}/{self._own.host_count}", rule, fix)


def _finished_jobs(previous: HostStatus | None, pod: PodStatus) -> list[str]:
    """The commands that the pod has finished with this host, including that of `previous`."""
    if previous is None:
        return []
    jobs = list(previous.finished_jobs)
    final_verdict = pod.final_verdict(previous.round)
    if previous.has_finished and final_verdict is not None and final_verdict.outcome == Outcome.FINISHED:
        jobs.append(previous.job)
    return jobs[-MAX_REMEMBERED:]


def _was_lost_in_attempt(previous: HostStatus, pod: PodStatus) -> bool:
    """Whether `previous` describes an attempt of the run that is still going on."""
    if pod.is_run_over(previous.round) or previous.run != pod.run:
        return False
    return previous.state != status.WAITING and pod.position > Position.at(previous.round, GATHERING)

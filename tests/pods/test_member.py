"""One host's protocol, stepped by hand through an order of events that real processes meet only rarely."""

import dataclasses

import pytest

from robust_tpu.model_dir import status
from robust_tpu.model_dir.attempts import Outcome
from robust_tpu.supervise.pod import operations
from robust_tpu.supervise.pod.arrival import Place
from robust_tpu.supervise.pod.context import Context
from robust_tpu.supervise.pod.member import Member
from robust_tpu.supervise.pod.pod_status import PodStatus, Verdict
from robust_tpu.supervise.pod.sync import Sync


def poll(sync, files):
    steps = sync.poll()
    answer = None
    try:
        while True:
            request = steps.send(answer)
            if isinstance(request, operations.ReadFiles):
                answer = [files.get(name) for name in request.names]
            elif isinstance(request, operations.ReplaceFile):
                answer = files.get(request.name) == request.old
                if answer:
                    files[request.name] = request.new
    except StopIteration:
        pass


def wait_once(host, sync, files):
    assert isinstance(next(host), operations.Wait)
    poll(sync, files)


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_supervisor_that_reads_the_verdict_before_it_has_written_logs_only_if_it_still_has_its_place(is_replaced):
    pod = PodStatus(2).with_verdict(Verdict(Outcome.PREEMPTED, 75, host=1, restart=True))
    own = status.HostStatus(1, 2, supervisor="frozen", run=pod.run, round=pod.round, state=status.ENDED)
    stored = dataclasses.replace(own, supervisor="new" if is_replaced else "frozen")
    files = {status.POD_FILE: status.encode(pod), own.file_name: status.encode(stored)}
    context = Context("model", 60, lambda: 0.0, print)
    sync = Sync(Place(own, status.encode(own), pod), context, lambda: 0.0)
    host = Member(sync, context, max_restarts=9).run()

    wait_once(host, sync, files)
    if is_replaced:
        with pytest.raises(StopIteration, match="another supervisor has taken this host's place"):
            next(host)
    else:
        assert isinstance(next(host), operations.LogAttempt)

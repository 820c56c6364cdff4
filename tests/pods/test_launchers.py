"""Real supervisors, started, doubled and replaced as launchers do it. `tests/simulator/pod` tries far more orders."""

import json
import os
import signal

import pytest
import yaml

from robust_tpu import cli
from tests.support import processes
from tests.support.bucket import Bucket
from tests.support.processes import wait_until

from .harness import Pod

pytestmark = pytest.mark.stacks("estimator")
ONCE = ("--max-restarts", 0)
UNTIL_ENOUGH = """
    for step in range(10**6):
        robust_tpu.beat(step)
        time.sleep(0.05)
        if (here / "enough").exists() or (here / f"enough-{host}").exists():
            break
"""


@pytest.fixture
def pod(tmp_path):
    with Pod(tmp_path, count=2) as pod:
        yield pod


def host_status(pod, host):
    file = pod.model_dir / f"robust_tpu_status/host-{host}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def start_and_let_host_1_finish(pod):
    pod.script(UNTIL_ENOUGH, *ONCE)
    (pod.folder / "enough-1").touch()
    pod.start()
    wait_until(lambda: host_status(pod, 1).get("state") == "ended")


@pytest.mark.parametrize("is_on_another_machine", [False, True])
def test_a_second_supervisor_of_a_host_stands_by_and_exits_as_the_first(pod, is_on_another_machine):
    pod.script(UNTIL_ENOUGH, *ONCE)
    pod.start()
    wait_until(lambda: pod.starts() == [1, 1])
    if is_on_another_machine:
        pod.env = {**os.environ, "TMPDIR": str(pod.folder)}
    twin = pod.launch(1)
    wait_until(lambda: "Another supervisor may be running host 1" in pod.output(1))
    (pod.folder / "enough").touch()
    assert (pod.wait(), twin.wait(60), pod.starts()) == ([0, 0], 0, [1, 1]), pod.outputs()


def test_a_frozen_supervisor_that_was_replaced_ends_its_trainer(pod):
    pod.script(UNTIL_ENOUGH)
    pod.start()
    wait_until(lambda: host_status(pod, 1).get("step"))
    frozen = pod.supervisors[1]
    processes.freeze(frozen.pid)
    pod.env = {**os.environ, "TMPDIR": str(pod.folder)}
    pod.start(1)
    wait_until(lambda: pod.starts() == [2, 2])
    frozen.send_signal(signal.SIGCONT)
    assert (frozen.wait(60), "another supervisor has taken this host's place" in pod.output(1)) == (75, True)
    (pod.folder / "enough").touch()
    assert pod.wait() == [0, 0], pod.outputs()
    assert pod.logged(1, "outcome") == ["preempted", "finished"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("is_replaced_in_time", [True, False])
@pytest.mark.long
def test_a_host_that_has_finished_is_replaced_without_running_again(pod, number, is_replaced_in_time):
    start_and_let_host_1_finish(pod)
    pod.supervisors[1].send_signal(number)
    pod.supervisors[1].wait(60)
    if not is_replaced_in_time:
        (pod.folder / "enough").touch()
        assert pod.supervisors[0].wait(60) == 0, pod.outputs()
    pod.start(1)
    wait_until(lambda: host_status(pod, 1)["is_newcomer"])
    (pod.folder / "enough").touch()
    assert (pod.wait(), pod.starts(), pod.status()[0]) == ([0, 0], [1, 1], 0), pod.outputs()


def test_the_next_command_does_not_erase_the_verdict(pod):
    start_and_let_host_1_finish(pod)
    processes.freeze(pod.supervisors[1].pid)
    (pod.folder / "enough").touch()
    assert pod.supervisors[0].wait(60) == 0
    pod.supervisors[0] = pod.launch(0, "evaluate")
    wait_until(lambda: pod.starts() == [2, 1])
    pod.supervisors[1].send_signal(signal.SIGCONT)
    assert (pod.supervisors[1].wait(60), pod.starts()) == (0, [2, 1]), pod.outputs()
    pod.supervisors[1] = pod.launch(1, "evaluate")
    assert (pod.wait(), pod.starts()) == ([0, 0], [2, 2]), pod.outputs()


def test_one_host_alone_does_not_run_a_command_that_has_ended(pod):
    pod.script("sys.exit(65)", "--startup-timeout", 5)
    pod.start()
    assert pod.wait() == [65, 65]
    pod.start(0)
    assert (pod.wait(), pod.starts()[0], pod.status()[0]) == ([65, 65], 1, 1), pod.outputs()


def test_a_pod_has_not_finished_without_a_host_that_does_not_share_its_folder(pod):
    pod.script("", "--startup-timeout", 5)
    pod.start(0)
    pod.model_dir = pod.folder / "local disk"
    pod.start(1)
    assert (pod.wait(), pod.starts()) == ([75, 75], [1, 1]), pod.outputs()
    assert all("does not share their --model-dir" in pod.output(host) for host in range(2)), pod.outputs()


def test_hosts_that_disagree_about_the_count_are_both_told(pod):
    pod.script(UNTIL_ENOUGH)
    pod.start(0)
    wait_until(lambda: pod.starts() == [1, 0])
    pod.supervisors[1] = pod.launch(1, count=3)
    assert (pod.wait(), pod.starts()) == ([78, 78], [1, 0]), pod.outputs()
    assert "was started with a host count of 3, and this pod has 2" in pod.output(0)
    assert "whose host count is 2" in pod.output(1)


@pytest.mark.parametrize("lost", [[0], [0, 1]])
def test_the_budget_outlives_the_leader_and_the_entire_pod(pod, lost):
    script = """
        robust_tpu.beat(10 * attempt)
        meet("step")
        if attempt == 2:
            time.sleep(1)
            (here / f"up-{host}").touch()
            time.sleep(3600)
        sys.exit(3)
    """
    pod.script(script, "--max-restarts", 2, "--give-up-code", 42)
    pod.start()
    wait_until(lambda: len(list(pod.folder.glob("up-*"))) == 2)
    for host in lost:
        pod.supervisors[host].kill()
    pod.start(*lost)
    assert pod.wait() == [42, 42], pod.outputs()
    assert pod.starts() == [2 + len(lost)] * 2  # The loss of all costs no restart.
    assert "--max-restarts is 2" in pod.output(1)


def test_a_file_from_a_newer_version_is_refused(pod):
    pod.script("")
    (pod.model_dir / "robust_tpu_status").mkdir(parents=True)
    (pod.model_dir / "robust_tpu_status/pod.json").write_text('{"version": 2, "hosts": []}')
    pod.start()
    assert (pod.wait(), pod.starts()) == ([78, 78], [0, 0])
    assert "from a newer robust_tpu" in pod.output(1)


@pytest.mark.parametrize("stays_so", [pytest.param(True, marks=pytest.mark.long), False])
def test_read_only_credentials_are_refused_unless_they_recover(pod, stays_so):
    with Bucket() as bucket:
        pod.model_dir = bucket.url("model")
        pod.env = {**os.environ, **bucket.gcsfs_env()}
        bucket.permissions -= {"create", "delete"}
        flags = ["--recovery-timeout", 1] if stays_so else []
        pod.script("", *flags)
        pod.start()
        wait_until(lambda: all("not authorized" in pod.output(host) for host in range(2)))
        if stays_so:
            assert (pod.wait(), pod.starts()) == ([78, 78], [0, 0]), pod.outputs()
        else:
            bucket.permissions |= {"create", "delete"}
            assert (pod.wait(), pod.starts()) == ([0, 0], [1, 1]), pod.outputs()
    assert ("cannot be written" in pod.output(0)) == stays_so


def test_an_error_that_follows_from_another_hosts_is_not_blamed(pod):
    script = """
        class JaxRuntimeError(RuntimeError):
            pass
        def fail():
            raise ConnectionResetError("reset by peer") if host else JaxRuntimeError("INTERNAL: words that are new")
        train(lambda: (meet("fault"), fail()))
    """
    pod.script(script)
    pod.start()
    assert (pod.wait(), pod.logged(0, "culprit")) == ([0, 0], [1, None]), pod.outputs()


def test_the_jobset_manifest_stops_on_the_code_that_its_command_gives_up_with():
    jobset = yaml.safe_load((processes.ROOT / "examples/jobset.yaml").read_text())["spec"]
    job = jobset["replicatedJobs"][0]["template"]["spec"]
    template = job["template"]["spec"]
    (container,) = template["containers"]
    args = cli._make_parser("run").parse_args(container["command"][1:])
    evictions, giving_up = job["podFailurePolicy"]["rules"]
    assert (evictions["action"], evictions["onPodConditions"][0]["type"]) == ("Ignore", "DisruptionTarget")
    assert (giving_up["action"], giving_up["onExitCodes"]["values"]) == ("FailJob", [args.give_up_code])
    assert template["terminationGracePeriodSeconds"] > args.grace
    assert int(container["env"][0]["value"]) == job["completions"] == job["parallelism"]

"""Real supervisors around small scripts that keep in step through a barrier."""

import json
import os
import signal
import sys

import pytest

from tests.support.bucket import Bucket
from tests.support.processes import wait_until

pytestmark = pytest.mark.stacks("estimator", "legacy")
ONE_STACK = pytest.mark.stacks("estimator")
ONCE = ("--max-restarts", 0)
FAULTS = {
    "input": ("next(batches())", "stalled", "is waiting for input at step 24"),
    "blocked": ("time.sleep(3600)", "stalled", "is blocked in <lambda>, line 22 at step 24"),
    "crash": ("{}['x']", "failed", "crashed at step 24: KeyError: 'x'"),
    "killed": ("(time.sleep(1), os.kill(os.getpid(), 9))", "failed", "crashed at step 24: killed by SIGKILL"),
    "frozen": ("(time.sleep(1), os.kill(os.getpid(), 19))", "stalled", "is frozen or holding the GIL at step 24"),
    "early": ("sys.exit()", "failed", "finished early at step 24, before the other hosts"),
}


@pytest.mark.parametrize("fault", [pytest.param(f, marks=[] if f == "input" else ONE_STACK) for f in FAULTS])
def test_every_host_names_the_culprit_and_all_restart(pod, fault):
    code, outcome, what = FAULTS[fault]
    timeout = 600 if fault in ("crash", "killed") else 6  # Those must end the others at once.
    pod.script(f"train(lambda: host == 2 and {code})", "--step-timeout", timeout)
    pod.start()
    assert pod.wait() == [0, 0, 0], pod.outputs()
    causes = [pod.logged(host, "cause") for host in range(3)]
    assert causes == [[f"waiting for host 2, which {what}", ""]] * 2 + [[f"host 2 {what}", ""]], pod.outputs()
    assert [pod.logged(host, "outcome") for host in range(3)] == [[outcome, "finished"]] * 3
    assert pod.logged(0, "culprit") == [2, None]


@ONE_STACK
def test_all_give_up_together_with_one_event_and_can_be_launched_again(pod):
    tell = f"{sys.executable} -c \"import sys; open('{pod.folder}/events', 'a').write(sys.stdin.read())\""
    pod.script("train(lambda: host == 1 and sys.exit(65))", "--on-event", tell, "--grace", 20)
    pod.start()
    assert pod.wait() == [65] * 3, pod.outputs()
    code, status = pod.status()
    assert (code, status["state"], status["culprit"]["host"], len(status["attempts"])) == (1, "failed", 1, 1)
    pod.start()
    assert pod.wait() == [0] * 3, pod.outputs()
    events = [json.loads(line) for line in (pod.folder / "events").read_text().splitlines()]
    assert [(event["event"], event["culprit"]) for event in events] == [("give-up", 1), ("finish", None)]
    assert pod.status()[0] == 0


@ONE_STACK
@pytest.mark.parametrize(
    ("lost", "number"), [pytest.param(0, signal.SIGKILL, marks=pytest.mark.long), (2, signal.SIGTERM)]
)
def test_a_supervisor_that_comes_back_rejoins(pod, lost, number):
    pod.script(f"train(lambda: host == {lost} and (time.sleep(1), (here / 'now').touch(), time.sleep(3600)))")
    pod.start()
    wait_until((pod.folder / "now").exists)
    pod.supervisors[lost].send_signal(number)
    wait_until(lambda: pod.logged(1, "cause"), 90)
    what = "is gone with its supervisor" if number == signal.SIGKILL else "was stopped at step 24: SIGTERM"
    assert f"waiting for host {lost}, which {what}" in pod.logged(1, "cause")[0]
    pod.start(lost)
    assert pod.wait() == [0, 0, 0], pod.outputs()
    assert pod.logged(1, "outcome") == ["preempted", "finished"]


@ONE_STACK
def test_a_pod_that_was_killed_is_lost_and_starts_again_at_no_cost_in_restarts(pod):
    pod.script("train(lambda: (time.sleep(2), (here / 'now').touch(), time.sleep(3600)))", *ONCE)
    pod.start()
    wait_until((pod.folder / "now").exists)
    code, status = pod.status()
    assert (code, [(host["state"], host["phase"]) for host in status["hosts"]]) == (3, [("running", "step")] * 3)
    for supervisor in pod.supervisors.values():
        supervisor.kill()
    wait_until(lambda: pod.status()[0] == 1)
    pod.start()
    assert pod.wait() == [0, 0, 0], pod.outputs()


@ONE_STACK
def test_the_pod_gives_up_on_a_host_that_stays_away(pod):
    pod.script(
        "train(lambda: host == 1 and (time.sleep(1), (here / 'now').touch(), time.sleep(3600)))",
        "--recovery-timeout",
        3,
    )
    pod.start()
    wait_until((pod.folder / "now").exists)
    pod.supervisors[1].terminate()
    assert pod.wait() == [75, 143, 75], pod.outputs()
    assert "waiting for host 1, which did not come back" in pod.output(2)


@ONE_STACK
def test_a_host_that_is_stopped_while_it_waits_for_the_rest_logs_its_attempt(pod):
    pod.script("time.sleep(3600 * host)", *ONCE)
    pod.start()
    wait_until(lambda: [host["state"] for host in pod.status()[1].get("hosts", [])] == ["ended", "running", "running"])
    pod.supervisors[0].terminate()
    assert (pod.supervisors[0].wait(60), pod.logged(0, "outcome")) == (143, ["interrupted"])


@ONE_STACK
def test_ctrl_c_on_one_host_stops_all(pod):
    pod.script("train(lambda: host == 1 and (time.sleep(1), (here / 'now').touch(), time.sleep(3600)))")
    pod.start()
    wait_until((pod.folder / "now").exists)
    pod.supervisors[1].send_signal(signal.SIGINT)
    assert pod.wait() == [130] * 3, pod.outputs()


@ONE_STACK
@pytest.mark.parametrize("absent", [0, 2])
def test_a_host_that_never_started_is_named(pod, absent):
    pod.script("train()", "--startup-timeout", 4, *ONCE)
    pod.start(*{0, 1, 2} - {absent})
    assert pod.wait() == [75, 75], pod.outputs()
    assert pod.logged(1, "cause") == [f"waiting for host {absent}, which never started"]
    assert pod.status()[1]["hosts"][absent]["state"] == "never started"


@ONE_STACK
def test_the_pod_waits_for_a_host_that_starts_after_the_others_have_finished(pod):
    pod.script("", *ONCE)
    pod.start(0, 1)
    wait_until(lambda: "There is no status from host 2" in pod.output(1))
    pod.start(2)
    assert pod.wait() == [0, 0, 0], pod.outputs()
    assert pod.starts() == [1, 1, 1]


@ONE_STACK
def test_only_the_leader_repairs_and_every_host_runs_before_restart(pod):
    script = """
        import zipfile
        def crash_while_saving():
            for epoch in (1, 2):
                with zipfile.ZipFile(here / f"model/epoch_{epoch}.keras", "w") as archive:
                    archive.writestr("weights", "0" * 999)
            os.truncate(here / "model/epoch_2.keras", 99)
            sys.exit(1)
        train(lambda: host == 2 and crash_while_saving())
    """
    pod.script(script, "--before-restart", "echo set up")
    pod.start()
    assert pod.wait() == [0, 0, 0], pod.outputs()
    assert ["epoch_2.keras" in pod.output(host) for host in range(3)] == [True, False, False]
    assert [pod.output(host).count("set up") for host in range(3)] == [1, 1, 1]


@ONE_STACK
def test_the_others_wait_for_a_host_that_saves_or_exports(pod):
    script = """
        import atexit
        def save_model():
            time.sleep(7)
        atexit.register(meet, "exit")
        train(lambda: host == 0 and save_model())
        time.sleep(7 * (host == 0))
    """
    pod.script(script, "--step-timeout", 5, *ONCE)
    pod.start()
    assert pod.wait() == [0, 0, 0], pod.outputs()
    assert "Ending process" not in pod.outputs()
    assert pod.status()[1]["time"]["saving"] > 5


@ONE_STACK
def test_a_host_that_waits_for_its_own_input_does_not_wait_for_one_that_saves(pod):
    script = """
        def save_model():
            meet("save")
        train(lambda: next(batches()) if host == 2 else save_model())
    """
    pod.script(script, "--step-timeout", 5, *ONCE)
    pod.start()
    assert pod.wait() == [75] * 3, pod.outputs()
    assert pod.logged(2, "cause") == ["host 2 is waiting for input at step 24"]


@ONE_STACK
def test_a_slow_host_is_named_in_a_warning(pod):
    script = """
        for step in range(10**6):
            robust_tpu.beat(step)
            time.sleep(0.2 if host == 1 else 0.05)
            if (here / "enough").exists():
                break
    """
    pod.script(script, *ONCE)
    pod.start()
    wait_until(lambda: "host 1 is slow" in pod.output(2))
    (pod.folder / "enough").touch()
    assert pod.wait() == [0, 0, 0], pod.outputs()


@ONE_STACK
@pytest.mark.long
def test_in_a_bucket_an_outage_ends_nothing_and_the_shared_object_is_not_written_twice_in_a_second(pod):
    with Bucket() as bucket:
        pod.model_dir = bucket.url("model")
        pod.env = {**os.environ, **bucket.gcsfs_env()}
        script = """
            for step in range(10**6):
                (here / "stepped").touch()
                robust_tpu.beat(step)
                time.sleep(0.2)
                if (here / "enough").exists():
                    break
        """
        pod.script(script, *ONCE)
        pod.start()
        wait_until((pod.folder / "stepped").exists)
        arrivals = len(bucket.requests)  # Several hosts try to create the object, and only one does.

        def pod_writes():
            later = bucket.requests[arrivals:]
            return [one.time for one in later if one.operation == "write" and one.name.endswith("pod.json")]

        writes = wait_until(lambda: len(pod_writes()) >= 3 and pod_writes())
        bucket.before = lambda _: 503
        began = bucket.requests[-1].time
        wait_until(lambda: bucket.requests[-1].time > began + 35, 90)
        bucket.before = None
        (pod.folder / "enough").touch()
        assert pod.wait() == [0, 0, 0], pod.outputs()
    assert min(later - at for at, later in zip(writes, writes[1:])) > 0.9


def test_a_pod_that_exits_short_of_the_step_is_restarted_as_one(pod):
    pod.script("train(steps=5 * attempt)", "--until-step", 10)
    pod.start()
    assert pod.wait() == [0, 0, 0], pod.outputs()
    assert pod.logged(2, "cause") == ["exit code 0 at step 5, short of --until-step 10", ""]

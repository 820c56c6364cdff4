"""Real jax.distributed processes and MultiWorkerMirroredStrategy workers, through each fault."""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import loopback, processes

from .harness import Pod

pytestmark = pytest.mark.stacks("current")
TRAINERS = Path(__file__).with_name("trainers.py")
# By step: the fault, its host (counted round the pod), and what is said of it.
PLAN = {
    13: ("input", 2, "is waiting for input at step 13"),
    23: ("crash", 0, "crashed at step 23: ValueError: a crash"),
    33: ("frozen", 1, "is frozen or holding the GIL at step 33"),
    43: ("gone", 1, "is gone with its supervisor"),
    53: ("early", 2, "finished early at step 53"),
}


def command(framework, folder):
    return [sys.executable, TRAINERS, framework, folder, ",".join(str(loopback.free_port()) for _ in range(3))]


def undisturbed(framework, folder, count):
    folder.mkdir()
    words = command(framework, folder)
    with contextlib.ExitStack() as stack:
        runs = [
            stack.enter_context(processes.started(*words, n, count, env=loopback.server_env())) for n in range(count)
        ]
        errors = [run.communicate(timeout=200)[1] for run in runs]
    assert [run.returncode for run in runs] == [0] * count, errors
    return np.load(folder / "weights-0.npy")


@pytest.mark.timeout(1000)
@pytest.mark.parametrize(("framework", "count"), [("jax", 3), pytest.param("tensorflow", 2, marks=pytest.mark.long)])
def test_each_fault_has_the_right_culprit_and_the_weights_are_unchanged(tmp_path, framework, count):
    expected = undisturbed(framework, tmp_path / "calm", count)
    for step, (fault, host, _) in PLAN.items():
        (tmp_path / f"fault-{step}").write_text(json.dumps([host % count, fault]))
    with Pod(tmp_path, count) as pod:
        pod.command, pod.env = command(framework, tmp_path), loopback.server_env()
        pod.flags = ("--step-timeout", 8, "--startup-timeout", 200)
        (tmp_path / "alone").touch()
        pod.start(*range(count - 1))
        processes.wait_until(lambda: "Attempt 1 ended" in pod.output(0), 200)
        (tmp_path / "alone").unlink()
        pod.start(count - 1)
        has_ended = lambda: pod.supervisors[0].poll() is not None  # noqa: E731
        processes.wait_until(lambda: (tmp_path / "kill-the-supervisor").exists() or has_ended(), 600)
        pod.supervisors[1].kill()
        processes.wait_until(lambda: "gone with" in pod.output(0) or has_ended(), 100)
        pod.start(1)
        assert pod.wait(400) == [0] * count, pod.outputs()

    causes = [cause for cause in pod.logged(0, "cause") if cause]
    assert causes[0] == f"waiting for host {count - 1}, which never started", pod.outputs()
    said = [cause.replace("waiting for host", "host").replace(", which", "") for cause in causes[-len(PLAN) :]]
    wanted = [f"host {host % count} {what}" for _, host, what in PLAN.values()]
    assert [cause[: len(start)] for cause, start in zip(said, wanted)] == wanted, causes
    assert causes[1 : -len(PLAN)] in ([], causes[:1])
    assert [np.load(tmp_path / f"weights-{n}.npy").tobytes() for n in range(count)] == [expected.tobytes()] * count


@pytest.mark.parametrize(
    ("what", "said"),
    [pytest.param("save", "saves a checkpoint alone", marks=pytest.mark.long), ("barrier", "enters a barrier alone")],
)
def test_a_host_that_waits_alone_for_the_others_is_named(tmp_path, what, said):
    with Pod(tmp_path, 2) as pod:
        pod.command = [sys.executable, TRAINERS.with_name("alone.py"), what, pod.model_dir, loopback.free_port()]
        pod.env, pod.flags = loopback.server_env(), ("--step-timeout", 8, "--startup-timeout", 40, "--max-restarts", 0)
        pod.start()
        assert 0 not in pod.wait(200), pod.outputs()
    assert pod.logged(0, "cause")[0].startswith(f"waiting for host 1, which {said}"), pod.outputs()

"""Who is at fault, who is slow, and which host this is."""

import json

import pytest

from robust_tpu import ConfigError
from robust_tpu.model_dir.status import HostStatus
from robust_tpu.supervise import hosts
from robust_tpu.supervise.pod import culprit

WAITS = {"outcome": "stalled", "stall_code": "peer", "step": 9, "phase": "step", "cause": "waiting for another host"}
WELL = {"outcome": "stalled", "bystander": True, "step": 9, "phase": "step"}
DONE = {"outcome": "finished", "step": 9}
LOST_PEER = {
    "outcome": "failed",
    "cause": "ValueError: Gloo all-reduce failed",
    "exit_code": 1,
    "step": 8,
    "lost_peer": True,
}
UNKNOWN = {"outcome": "stalled", "stall_code": "unknown", "step": 9, "stall_place": "in a, line 1", "cause": "unknown"}
TIMEOUT = {"outcome": "failed", "cause": "TimeoutError", "error_kind": "transient", "step": 9}
DEVICE_ERROR = {
    "outcome": "failed",
    "cause": "JaxRuntimeError",
    "error_kind": "unclassified",
    "step": 8,
    "from_runtime": True,
}
ABORTED = {"outcome": "failed", "cause": "exit code 1", "exit_code": 1, "step": 9}


@pytest.mark.parametrize(
    ("others", "odd", "what"),
    [
        (WAITS, {**WELL, "stall_code": "checkpoint"}, "is blocked in a checkpoint at step 9"),
        (WAITS, UNKNOWN, "is blocked in a, line 1 at step 9"),
        (WAITS, {**WAITS, "step": 7}, "is blocked at step 7"),
        (UNKNOWN, {**UNKNOWN, "stall_place": "in b, line 2"}, "is blocked in b, line 2 at step 9"),
        (LOST_PEER, {"outcome": "failed", "cause": "killed by SIGKILL", "step": 9}, "crashed at step 9: killed by"),
        (LOST_PEER, {"outcome": "gone", "step": 9}, "is gone with its supervisor"),
        (LOST_PEER, DONE, "finished early at step 9"),
        (
            {**LOST_PEER, "cause": "killed by SIGABRT", "exit_code": 134, "lost_peer": False},
            {**WELL, "stall_code": "frozen"},
            "is frozen",
        ),
        (WELL, TIMEOUT, "crashed at step 9: TimeoutError"),
        (DONE, TIMEOUT, "crashed at step 9: TimeoutError"),
        (DONE, {"outcome": "failed", "cause": "exit code 1", "step": 9}, "crashed at step 9: exit code 1"),
        ({**WAITS, "step": None, "stall_code": "not-joined"}, {"outcome": "absent"}, "never started"),
        (DONE, {"outcome": "absent"}, "never started"),
        (DEVICE_ERROR, TIMEOUT, "crashed at step 9: TimeoutError"),
        ({**DEVICE_ERROR, "lost_peer": True}, {**TIMEOUT, "lost_peer": True}, "crashed at step 9: TimeoutError"),
        (DEVICE_ERROR, {**ABORTED, "script_ended": True}, "crashed at step 9: exit code 1"),
        (ABORTED, DEVICE_ERROR, "crashed at step 8: JaxRuntimeError"),
        (WAITS, {**WAITS, "meeting": "save"}, "saves a checkpoint alone at step 9"),
        (DONE, {**WAITS, "meeting": "save"}, "saves a checkpoint alone at step 9"),
        (LOST_PEER, {**WAITS, "meeting": "barrier"}, "enters a barrier alone at step 9"),
        ({**WAITS, "meeting": "barrier"}, UNKNOWN, "is blocked in a, line 1 at step 9"),
        ({**WAITS, "meeting": "barrier"}, DONE, "finished early at step 9"),
        (WAITS, {**WELL, "phase": "evaluation"}, "is still in the phase 'evaluation' at step 9"),
    ],
)
@pytest.mark.parametrize("place", [0, 2, 3])
def test_the_host_that_differs_is_named(others, odd, what, place):
    verdict = culprit.judge({n: HostStatus(n, **(odd if n == place else others)) for n in range(4)})
    assert verdict.cause(1).startswith(f"waiting for host {place}, which {what}")
    assert verdict.exit_code != 0


@pytest.mark.parametrize(
    ("places", "host", "what"),
    [
        (["in poll, line 1", "in poll, line 2", "in load, line 9"], 2, "is blocked in load"),
        (["in a, line 1", "in b, line 2", "in c, line 3"], None, "no host stands out"),
    ],
)
def test_hosts_on_different_lines_of_one_function_are_alike(places, host, what):
    verdict = culprit.judge({n: HostStatus(n, **{**UNKNOWN, "stall_place": at}) for n, at in enumerate(places)})
    assert (verdict.host, what in verdict.what) == (host, True)


def test_a_pod_has_finished_only_if_every_host_has():
    assert culprit.judge({n: HostStatus(n, **DONE) for n in range(3)}).exit_code == 0
    for ending in (WAITS, TIMEOUT, LOST_PEER, {"outcome": "gone"}, {"outcome": "absent"}):
        verdict = culprit.judge({0: HostStatus(0, **DONE), 1: HostStatus(1, **ending)})
        assert verdict.outcome != "finished"
        assert verdict.exit_code != 0


def test_no_host_is_blamed_for_what_all_do():
    verdict = culprit.judge({n: HostStatus(n, **WAITS) for n in range(3)})
    assert (verdict.host, verdict.outcome, "every host is in the same place" in verdict.what) == (None, "stalled", True)


def test_a_host_without_a_supervisor_is_not_blamed_once_steps_were_made():
    assert culprit.judge({0: HostStatus(0, outcome="absent"), 1: HostStatus(1, **UNKNOWN)}).host == 1


@pytest.mark.parametrize(
    ("rates", "waits", "slow"),
    [
        ([2, 2, 1], [None] * 3, 2),
        ([2, 2.2, 1.9], [0.9, 0.2, 0.95], 1),
        ([2, 2.2, 1.9], [0.9, 0.8, 0.95], None),
        ([2, 2, 2], [0.3, 0, 0.4], None),
    ],
)
def test_a_slow_host(rates, waits, slow):
    found = culprit.slow_host([HostStatus(n, phase="step", rate=rates[n], wait_share=waits[n]) for n in range(3)])
    assert (found and found[0]) == slow


def tf_config(task, index, **cluster):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": task, "index": index}})}


@pytest.mark.parametrize(
    ("env", "place"),
    [
        ({}, (0, 1)),
        ({"TPU_WORKER_ID": "1", "TPU_WORKER_HOSTNAMES": "a,b,c,d"}, (1, 4)),
        ({"TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "localhost"}, (0, 1)),
        (
            {
                "TPU_WORKER_ID": "1",
                "TPU_WORKER_HOSTNAMES": "a,b",
                "MEGASCALE_NUM_SLICES": "3",
                "MEGASCALE_SLICE_ID": "2",
            },
            (5, 6),
        ),
        ({"TPU_WORKER_ID": "1", "TPU_WORKER_HOSTNAMES": "a,b", "MEGASCALE_NUM_SLICES": ""}, (1, 2)),
        ({"TPU_WORKER_ID": "3", "TPU_WORKER_HOSTNAMES": "a,b", "TPU_PROCESS_ADDRESSES": "a:1,a:2,b:1,b:2"}, (3, 4)),
        (tf_config("worker", 1, chief=["a"], worker=["b", "c"]), (2, 3)),
        (tf_config("evaluator", 0, worker=["b", "c"]), (0, 1)),
        (tf_config("worker", 1, ps=["a"], worker=["b", "c"]), (0, 1)),
        ({"TF_CONFIG": "{"}, (0, 1)),
        ({"SLURM_PROCID": "3", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "4"}, (3, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_NODELIST": "n[1-8]"}, (0, 1)),
        ({"JOB_COMPLETION_INDEX": "2", "NUM_HOSTS": "4"}, (2, 4)),
        ({"JOB_COMPLETION_INDEX": "2"}, (0, 1)),
    ],
)
def test_the_place_comes_from_the_launcher_unless_the_flag_gives_it(env, place):
    assert hosts.find(None, env)[:2] == place
    assert hosts.find("0/1", env)[:2] == (0, 1)


def test_the_addresses_may_be_in_a_file(tmp_path):
    env = {"TPU_WORKER_ID": "2", "TPU_PROCESS_ADDRESSES": "a:1", "TPU_PROCESS_ADDRESSES_PATH": str(tmp_path / "list")}
    with pytest.raises(ConfigError, match="TPU_PROCESS_ADDRESSES_PATH"):
        hosts.find(None, env)
    (tmp_path / "list").write_text("a:1,a:2,b:1\n")
    assert hosts.find(None, env)[:2] == (2, 3)


@pytest.mark.parametrize("flag", ["4/4", "2", "-1/4", "0/0", "a/b", "/4", "1/5000"])
def test_a_bad_place_is_refused(flag):
    with pytest.raises(ConfigError, match="--host"):
        hosts.find(flag, {})

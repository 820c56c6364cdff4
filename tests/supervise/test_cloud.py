"""The real google-cloud-tpu client against a stand-in service."""

import os
import re
import sys
import threading
from pathlib import Path

import pytest
from google.cloud import tpu_v2

from robust_tpu import ConfigError, StallError
from robust_tpu.base import storage
from robust_tpu.supervise.cloud import api as cloud_api, states as cloud_states, tpu as cloud_tpu
from robust_tpu.supervise.cloud.tpu import CloudTpu
from tests.support import processes

from .tpu_service import PARENT, TpuService, as_json, documented, error

NODE = f"{PARENT}/nodes/mine"
QUEUED = f"{PARENT}/queuedResources/mine"
OTHER = f"{PARENT}/nodes/mine-2"
SETTINGS = {
    "description": "é",
    "accelerator_type": "v3-8",
    "runtime_version": "tpu-vm-tf-2.15.0-se",
    "network_config": {"network": "net", "enable_external_ips": True},
    "service_account": {"email": "trainer@p.invalid", "scope": ["storage"]},
    "scheduling_config": {"preemptible": True},
    "labels": {"team_name": "lm"},
    "metadata": {"startup-script": "pip install ."},
    "tags": ["ssh"],
    "data_disks": [{"source_disk": "disks/d", "mode": "READ_ONLY"}],
    "shielded_instance_config": {"enable_secure_boot": True},
}
OUTPUT = {
    "id": 7,
    "create_time": {"seconds": 1},
    "health": "TIMEOUT",
    "health_description": "gone",
    "network_endpoints": [{"port": 8470}],
    "api_version": "V2",
    "symptoms": [{"details": "x"}],
    # These repeat other fields.
    "accelerator_config": {"type_": "V3", "topology": "2x2"},
    "network_configs": [SETTINGS["network_config"]],
}
WAITING = {"CREATING", "STARTING", "RESTARTING", "REIMAGING", "REPAIRING", "STOPPING", "DELETING", "HIDING", "UNHIDING"}


def node(state, name=NODE, **fields):
    return as_json(tpu_v2.Node(name=name, state=state, **{**SETTINGS, **OUTPUT, **fields}))


def request(node_fields, **fields):
    spec = {"parent": PARENT, "node_id": "n", "node": node_fields}
    return tpu_v2.QueuedResource(tpu={"node_spec": [spec]}, spot={}, **fields)


def queued(state, initiator="SERVICE", **fields):
    state = {"state": state, "state_initiator": initiator}
    return as_json(request({**SETTINGS, **OUTPUT}, name=QUEUED, state=state, create_time={"seconds": 1}, **fields))


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(cloud_tpu, "POLL_SECONDS", 0.005)
    with TpuService() as service:
        monkeypatch.setattr(tpu_v2, "TpuClient", service.client)
        service.resources[OTHER] = node("PREEMPTED", OTHER)
        yield service
    assert OTHER not in {name for _, name in service.requests}


@pytest.fixture
def ensure_ready(service, tmp_path):
    def ensure_ready(name=NODE, timeout=60, recreate=True):
        CloudTpu(name, str(tmp_path), recreate=recreate).ensure_ready(timeout)

    return ensure_ready


def replies(service, method, *answers):
    """Give the next requests of that method these answers. None is the normal one."""
    queue = list(answers)

    def next_answer(asked, _name):
        if asked == method and queue:
            return queue.pop(0)
        return None

    service.before = next_answer


def node_within(resource):
    """The node of a queued resource, or else the resource itself."""
    if "tpu" in resource:
        return resource["tpu"]["nodeSpec"][0]["node"]
    return resource


@pytest.mark.parametrize("state", ["PREEMPTED", "TERMINATED"])
def test_a_preempted_node_comes_back_with_the_same_settings(service, ensure_ready, state):
    service.resources[NODE] = node(state)
    ensure_ready()
    assert service.changes == [("DELETE", NODE), ("POST", f"{PARENT}/nodes")]
    assert service.created == [tpu_v2.Node(**SETTINGS)]
    assert service.resources[NODE]["state"] == "READY"


@pytest.mark.parametrize("name", [NODE, QUEUED])
def test_settings_that_are_newer_than_the_client_are_kept(service, ensure_ready, name):
    newer = {"bootDiskConfig": {"customerEncryptionKey": {"kmsKeyName": "k"}}}
    resource = service.resources[name] = node("PREEMPTED") if name == NODE else queued("SUSPENDED")
    node_within(resource).update(newer)
    ensure_ready(name)
    (body,) = service.bodies
    assert node_within(body).items() >= newer.items()


def test_an_operations_error_reaches_the_user(service, ensure_ready):
    service.resources[QUEUED] = queued("SUSPENDED")
    service.operation_errors = [{"code": 7, "message": "no right to use this queue"}] * 3
    with pytest.raises(ConfigError, match="no right to use this queue"):
        ensure_ready(QUEUED)


def test_a_topology_and_several_networks_are_kept(service, ensure_ready):
    kept = {
        "accelerator_config": {"type_": "V4", "topology": "2x4x4"},
        "network_configs": [{"network": n} for n in "ab"],
    }
    service.resources[NODE] = node("PREEMPTED", accelerator_type="v4-64", **kept)
    ensure_ready()
    assert service.created == [tpu_v2.Node({**SETTINGS, **kept, "accelerator_type": None, "network_config": None})]


@pytest.mark.parametrize(
    ("policy", "kept"),
    [({"valid_until_duration": {"seconds": 60}}, True), ({"valid_until_time": {"seconds": 60}}, False)],
)
def test_a_suspended_queued_resource_comes_back_with_the_same_settings(service, ensure_ready, policy, kept):
    service.resources[QUEUED] = queued("SUSPENDED", queueing_policy=policy)
    ensure_ready(QUEUED)
    assert service.changes == [("DELETE", QUEUED), ("POST", f"{PARENT}/queuedResources")]
    assert service.created == [request(SETTINGS, queueing_policy=policy if kept else None)]


def test_every_field_that_the_client_calls_output_is_left_out():
    output = documented(tpu_v2.Node, "Output only") | documented(tpu_v2.QueuedResource, "Output only")
    assert {"state", "id"} <= output
    assert set(cloud_states.with_json_names(dict.fromkeys(output))) <= cloud_states._OUTPUT_FIELDS


def outcome(service, ensure_ready, name):
    """What one look at the TPU leads to."""
    try:
        ensure_ready(name, timeout=1e-9)
    except StallError:
        return "wait"
    except ConfigError:
        return "stop"
    finally:
        assert not service.changes
    return "run"


@pytest.mark.parametrize("state", sorted(set(tpu_v2.Node.State.__members__) - {"PREEMPTED", "TERMINATED"}))
def test_a_node_is_deleted_in_no_other_state(service, ensure_ready, state, tmp_path):
    service.resources[NODE] = node(state)
    if state == "READY":
        expected = "run"
    elif state in WAITING or state == "STATE_UNSPECIFIED":
        expected = "wait"
    else:
        expected = "stop"
    assert outcome(service, ensure_ready, NODE) == expected
    assert not list(tmp_path.iterdir())  # Saving the settings is the first step to a deletion.


@pytest.mark.parametrize("initiator", ["USER", "STATE_INITIATOR_UNSPECIFIED"])
@pytest.mark.parametrize("state", sorted(tpu_v2.QueuedResourceState.State.__members__))
def test_a_queued_resource_is_deleted_in_no_other_state(service, ensure_ready, state, initiator, tmp_path):
    service.resources[QUEUED] = queued(state, initiator)
    if state == "ACTIVE":
        expected = "run"
    elif state == "FAILED" or (state, initiator) == ("SUSPENDED", "USER"):
        expected = "stop"
    else:
        expected = "wait"
    assert outcome(service, ensure_ready, QUEUED) == expected
    assert not list(tmp_path.iterdir())


UNCLEAR = {
    "500": error(500),
    "429": error(429),
    "no JSON": (200, b"<html>"),
    "empty": (200, {}),
    "a new state by name": (200, {**node("READY"), "state": "EVAPORATED"}),
    "a new state by number": (200, {**node("READY"), "state": 99}),
    "no settings": (200, {"name": NODE, "state": "PREEMPTED"}),
    "another TPU": (200, node("PREEMPTED", OTHER)),
}


@pytest.mark.parametrize("kind", UNCLEAR)
@pytest.mark.filterwarnings("ignore:Unrecognized")
def test_a_failed_or_unclear_reply_only_makes_it_ask_again(service, ensure_ready, kind):
    service.resources[NODE] = node("READY")
    replies(service, "GET", *[UNCLEAR[kind]] * 5)
    ensure_ready()
    assert service.requests == [("GET", NODE)] * 6


def test_a_tpu_that_someone_else_has_just_brought_back_is_not_deleted(service, ensure_ready):
    service.resources[NODE] = node("READY")
    replies(service, "GET", *[(200, node("PREEMPTED"))] * 2)
    ensure_ready()
    assert not service.changes


@pytest.mark.parametrize(
    ("resource", "recreate", "advice"),
    [
        (node("PREEMPTED"), False, "pass --recreate-tpu"),
        (node("PREEMPTED", queued_resource=QUEUED), True, f"It belongs to {QUEUED}"),
        (None, True, "is not found"),
    ],
    ids=["not asked to", "part of a queued resource", "missing"],
)
def test_it_stops_and_explains(service, ensure_ready, resource, recreate, advice):
    if resource is not None:
        service.resources[NODE] = resource
    with pytest.raises(ConfigError, match=advice):
        ensure_ready(recreate=recreate)
    assert not service.changes


def test_missing_rights_are_reported_soon(service, ensure_ready):
    service.before = lambda *_: error(403)
    with pytest.raises(ConfigError, match="Check the account's rights"):
        ensure_ready()


def test_nothing_is_deleted_unless_the_settings_were_saved(service, ensure_ready, monkeypatch):
    def full(path, content):
        raise OSError("No space left")

    monkeypatch.setattr(storage, "write_bytes", full)
    service.resources[NODE] = node("PREEMPTED")
    with pytest.raises(StallError, match="No space left"):
        ensure_ready(timeout=0.3)
    assert not service.changes


def test_a_lack_of_capacity_is_waited_out(service, ensure_ready):
    service.resources[NODE] = node("PREEMPTED")
    service.operation_errors = [{"code": 8, "message": "no capacity"}] * 4
    replies(service, "POST", error(429), error(503))
    ensure_ready()
    assert [method for method, _ in service.changes] == ["DELETE", *["POST"] * 7]
    assert service.created == [tpu_v2.Node(**SETTINGS)]


def test_a_tpu_that_its_owner_deletes_later_stays_deleted(service, ensure_ready):
    service.resources[NODE] = node("PREEMPTED")
    ensure_ready()
    del service.resources[NODE]
    with pytest.raises(ConfigError, match="is not found"):
        ensure_ready()


@pytest.mark.parametrize("content", ['{"version": 3, "settings": {}}', '{"vers', "[]"])
def test_saved_settings_that_cannot_be_read_are_not_overwritten(service, ensure_ready, tmp_path, content):
    service.resources[NODE] = node("PREEMPTED")
    with pytest.raises(StallError):
        ensure_ready(timeout=1e-9)
    (saved,) = tmp_path.iterdir()
    saved.write_text(content)
    with pytest.raises(ConfigError, match="cannot be read"):
        ensure_ready()
    assert (saved.read_text(), service.changes) == (content, [])


@pytest.mark.parametrize("silent", [f"GET {NODE}", "DELETE", "POST", f"GET {PARENT}/operations"])
def test_every_call_has_a_deadline(service, ensure_ready, monkeypatch, silent, caplog):
    monkeypatch.setattr(cloud_api, "CALL_SECONDS", 0.5)
    service.resources[NODE] = node("PREEMPTED")
    held = []
    over = threading.Event()

    def hold_the_first(method, name):
        if f"{method} {name}".startswith(silent) and not held:
            held.append(name)
            over.wait()
            return error(503)
        return None

    service.before = hold_the_first
    try:
        ensure_ready()
    finally:
        over.set()
    assert held
    assert "a request failed" in caplog.text
    assert service.created == [tpu_v2.Node(**SETTINGS)]


def test_missing_credentials_are_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "none"))  # The search for them ends here.
    with pytest.raises(ConfigError, match="gcloud auth application-default login"):
        CloudTpu(NODE, str(tmp_path), recreate=False)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.cloud.tpu_v2", None)
    with pytest.raises(ImportError, match='"cloud" extra'):
        CloudTpu(NODE, str(tmp_path), recreate=False)


# `robust-tpu`, with the client pointed at the stand-in.
CLI = """
import functools, sys
from google.cloud import tpu_v2
from robust_tpu import cli
from robust_tpu.supervise.cloud import tpu
from tests.supervise.tpu_client import client
tpu_v2.TpuClient = functools.partial(client, sys.argv[1])
tpu.POLL_SECONDS = 0.01
sys.exit(cli.main(sys.argv[2:]))
"""


def command(service, job, *words):
    flags = ["--model-dir", job.model_dir, "--backoff", 0, "--cloud-tpu", NODE, "--recreate-tpu"]
    return [sys.executable, "-c", CLI, service.host, "run", *flags, *words]


@pytest.mark.stacks("estimator")
@pytest.mark.parametrize("name", [NODE, QUEUED])
def test_the_oldest_client_that_is_declared_brings_a_spot_tpu_back_as_one(service, job, name):
    oldest = Path(sys.prefix, "oldest-client")
    (version,) = re.findall(r"google-cloud-tpu>=([\d.]+)", (processes.ROOT / "pyproject.toml").read_text())
    assert (oldest / f"google_cloud_tpu-{version}.0.dist-info").exists()
    spot = {"scheduling_config": {"spot": True}}
    service.resources[name] = node("PREEMPTED", **spot) if name == NODE else queued("SUSPENDED")
    words = command(service, job, "--cloud-tpu", name, "--", "true")
    words[2] = f"from google.cloud import tpu_v2; assert tpu_v2.__version__ == '{version}.0'\n{words[2]}"
    result = processes.run(*words, env=dict(os.environ, PYTHONPATH=str(oldest)))
    assert result.returncode == 0, result.stderr
    assert service.created == [tpu_v2.Node({**SETTINGS, **spot}) if name == NODE else request(SETTINGS)]


def test_a_dry_run_shows_the_plan_and_changes_nothing(service, job):
    service.resources[NODE] = node("PREEMPTED")
    result = processes.run(*command(service, job, "--dry-run", "--", *job.python("save(1)")))
    plan, _, settings = result.stdout.partition("\n")
    assert plan == "TPU mine is PREEMPTED. Would save its settings, delete it, and create it again."
    assert tpu_v2.Node.from_json(settings) == tpu_v2.Node(**SETTINGS)
    assert (result.returncode, service.changes, job.model_dir.exists()) == (0, [], False)


def test_a_preemption_ends_the_attempt_and_the_users_command_finds_the_new_tpu(service, job):
    service.resources[NODE] = node("READY")
    words = ["--before-restart", "sh -c 'echo set up >&2'", "--", *job.python("mark('up'); attempt == 1 and hang()")]
    with processes.started(*command(service, job, *words)) as run:
        job.wait_for("up")
        service.resources[NODE] = node("PREEMPTED")
        log = run.communicate(timeout=60)[1]
    assert run.returncode == 0
    assert (job.logged("outcome"), job.logged("cause")) == (["preempted", "finished"], ["TPU mine is PREEMPTED", ""])
    assert log.index("creating it") < log.index("set up")


@pytest.mark.stacks("current")
def test_of_a_pod_only_the_leader_recreates_the_tpu(service, job):
    service.resources[NODE] = node("READY")
    script = job.python("up = here / f'up-{sys.argv[1]}'\nif not up.exists(): up.touch(), hang()")
    words = [command(service, job, "--host", f"{host}/2", "--", *script, host) for host in range(2)]
    with processes.started(*words[0]) as leader, processes.started(*words[1]) as other:
        processes.wait_until(lambda: len(list(job.folder.glob("up-*"))) == 2)
        service.resources[NODE] = node("PREEMPTED")
        logs = [run.communicate(timeout=90)[1] for run in (leader, other)]
    assert (leader.returncode, other.returncode) == (0, 0), logs
    assert ["creating it" in log for log in logs] == [True, False]
    assert [method for method, _ in service.changes] == ["DELETE", "POST"]


def test_a_crash_between_deleting_and_creating_loses_nothing(service, job):
    service.resources[NODE] = node("PREEMPTED")
    with processes.started(*command(service, job, "--", "true")) as run:

        def crash(method, name):
            if method == "DELETE":
                run.kill()
                run.wait()
                del service.resources[NODE]

        service.before = crash
        processes.wait_until(lambda: NODE not in service.resources)
    assert not service.created
    assert processes.run(*command(service, job, "--", "true")).returncode == 0
    assert service.created == [tpu_v2.Node(**SETTINGS)]


def test_the_manual_names_every_state_that_leads_somewhere():
    manual = (processes.ROOT / "docs/cloud-tpu.md").read_text("utf-8")
    states = {*tpu_v2.Node.State.__members__, *tpu_v2.QueuedResourceState.State.__members__}
    assert {state for state in states if state not in manual} == {"STATE_UNSPECIFIED"}


def test_settings_that_the_first_release_saved_create_the_tpu(service, ensure_ready, tmp_path):
    (saved,) = (processes.ROOT / "tests/released/samples/tpu").iterdir()
    (tmp_path / saved.name).write_bytes(saved.read_bytes())
    ensure_ready()
    assert service.created == [tpu_v2.Node(**SETTINGS)]

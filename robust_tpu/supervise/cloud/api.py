"""One Cloud TPU node or queued resource, through the google-cloud-tpu client. Every call has a deadline."""

from __future__ import annotations

import json
import re
import time
from typing import Any, Callable, NamedTuple, TypeVar

from ...base import arguments
from ...base.blocking import call_with_deadline
from ...base.extras import require
from ...errors import StallError
from . import states
from .states import Action

T = TypeVar("T")
CALL_SECONDS = 60.0
_NAME = re.compile(r"(projects/[\w.:-]+/locations/[\w-]+)/(nodes|queuedResources)/(\w[\w-]*)", re.ASCII)
# The fields that the service fills in. All others are settings, including any that a later client adds.
_OUTPUT = {"name", "id", "state", "create_time", "api_version", "queued_resource", "multislice_node"}
_OUTPUT |= {"health", "health_description", "symptoms", "network_endpoints", "upcoming_maintenance"}
_REFUSALS = (400, 401, 403)
_RPC_REFUSALS = (3, 7, 16)  # The same in an operation: invalid argument, permission denied, unauthenticated.


class CallFailed(Exception):
    """A request failed. `refused` means that the service understood it, and will give the same answer again."""

    def __init__(self, message: str, refused: bool = False, status: int | None = None) -> None:
        super().__init__(message)
        self.refused, self.status = refused, status


class Reading(NamedTuple):
    state: str  # For people.
    action: Action
    settings: dict[str, Any] | None = None  # What would create it again, as JSON.
    advice: str = "Start it, or create it again, then rerun this command."  # For Action.STOP.


class TpuApi:
    def __init__(self, name: str) -> None:
        match = _NAME.fullmatch(name)
        if match is None:
            fix = "Write projects/PROJECT/locations/ZONE/nodes/NAME, or queuedResources in place of nodes."
            arguments.refuse("--cloud-tpu", name, "not the full name of a TPU", fix)
        self.name = name
        self._parent, self._queued, self._id = match[1], match[2] == "queuedResources", match[3]
        self._types = require("google.cloud.tpu_v2", extra="cloud", feature="--cloud-tpu")
        try:
            self._client = bounded(lambda: self._types.TpuClient(transport="rest"))
        except CallFailed as error:
            fix = "Sign in, as with: gcloud auth application-default login"
            arguments.refuse("--cloud-tpu", name, f"no client for it could be made ({error})", fix)

    def read(self) -> Reading:
        try:
            reply = _call(self._client.get_queued_resource if self._queued else self._client.get_node, name=self.name)
        except CallFailed as error:
            if error.status == 404:
                return Reading(states.MISSING, Action.STOP, advice="Check the name, or create the TPU.")
            raise
        # The service may give the project's number for its id.
        if reply.name.split("/")[2:] != self.name.split("/")[2:]:
            raise CallFailed(f"the reply is about {reply.name!r}")
        return _queued_reading(reply) if self._queued else _node_reading(reply)

    def delete(self) -> str:
        """Returns the operation's name. Without `force`, a queued resource that has running nodes is refused."""
        delete = self._client.delete_queued_resource if self._queued else self._client.delete_node
        return _call(delete, name=self.name).operation.name

    def create(self, settings: dict[str, Any]) -> str:
        """Returns the operation's name."""
        if self._queued:
            create = self._client.create_queued_resource
            resource = self._types.QueuedResource.from_json(json.dumps(settings))
            _drop_past_times(resource)
            fields = {"queued_resource_id": self._id, "queued_resource": resource}
        else:
            create = self._client.create_node
            fields = {"node_id": self._id, "node": self._types.Node.from_json(json.dumps(settings))}
        return _call(create, parent=self._parent, **fields).operation.name

    def is_done(self, operation: str) -> bool:
        """Raises CallFailed if the operation failed."""
        reply = _call(self._client.get_operation, request={"name": operation})
        if reply.error.code:
            raise CallFailed(reply.error.message, refused=reply.error.code in _RPC_REFUSALS)
        return reply.done


def bounded(function: Callable[[], T]) -> T:
    """Return `function()`, or raise CallFailed. The client's timeout misses credentials, and a reply that trickles."""
    try:
        return call_with_deadline(function, CALL_SECONDS, phase="Cloud TPU")
    except StallError:
        raise CallFailed(f"no reply within {CALL_SECONDS:g} s") from None
    except Exception as error:
        status = getattr(error, "code", None)
        raise CallFailed(f"{type(error).__name__}: {error}", status in _REFUSALS, status) from error


def _call(method: Callable[..., Any], **fields: Any) -> Any:
    return bounded(lambda: method(**fields, retry=None, timeout=CALL_SECONDS))


def _node_reading(node: Any) -> Reading:
    state = _enum_name(node, "state")
    action = states.node_action(state)
    if action is not Action.RECREATE:
        return Reading(state, action)
    if node.queued_resource:
        return Reading(state, Action.STOP, advice=f"It belongs to {node.queued_resource}: pass that name instead.")
    settings = _node_settings(_as_json(node))
    return _recreatable(state, settings, [settings])


def _queued_reading(resource: Any) -> Reading:
    state, initiator = _enum_name(resource.state, "state"), _enum_name(resource.state, "state_initiator")
    action = states.queued_action(state, initiator)
    if state == "SUSPENDED":
        state += f" by {initiator}"
    if resource.state.failed_data.error.message:
        state += f" ({resource.state.failed_data.error.message})"
    if action is not Action.RECREATE:
        return Reading(state, action)
    settings = {key: value for key, value in _as_json(resource).items() if key not in _OUTPUT}
    specs = settings.get("tpu", {}).get("node_spec", [])
    for spec in specs:
        spec["node"] = _node_settings(spec.get("node", {}))
    return _recreatable(state, settings, [spec["node"] for spec in specs])


def _recreatable(state: str, settings: dict[str, Any], nodes: list[dict[str, Any]]) -> Reading:
    accelerator = {"accelerator_type", "accelerator_config"}
    if nodes and all("runtime_version" in node and accelerator & set(node) for node in nodes):
        return Reading(state, Action.RECREATE, settings)
    return Reading(f"{state}, in a reply that lacks its settings", Action.ASK_AGAIN)


def _node_settings(node: dict[str, Any]) -> dict[str, Any]:
    """A reply describes some things twice, and a request may give only one of each pair."""
    settings = {key: value for key, value in node.items() if key not in _OUTPUT}
    if "accelerator_type" in settings:
        # A type names the chips, but only a topology says how they are laid out in three dimensions.
        has_shape = settings.get("accelerator_config", {}).get("topology", "").count("x") == 2
        settings.pop("accelerator_type" if has_shape else "accelerator_config", None)
    if "network_config" in settings:
        settings.pop("network_config" if len(settings.get("network_configs", [])) > 1 else "network_configs", None)
    if not settings.get("cidr_block", "").endswith("/29"):  # A request takes no other size.
        settings.pop("cidr_block", None)
    return settings


def _drop_past_times(resource: Any) -> None:
    """A request that is valid only until a time that has passed would fail at once."""
    raw = type(resource).pb(resource)
    until = raw.queueing_policy.valid_until_time.seconds or raw.queueing_policy.valid_interval.end_time.seconds
    if 0 < until < time.time():
        raw.ClearField("queueing_policy")


def _as_json(message: Any) -> dict[str, Any]:
    from google.protobuf import json_format

    return json_format.MessageToDict(type(message).pb(message), preserving_proto_field_name=True)


def _enum_name(message: Any, field: str) -> str:
    """The name of a field's value, or its number if the client doesn't know it."""
    raw = type(message).pb(message)
    value = raw.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number.get(getattr(raw, field))
    return value.name if value else f"state {getattr(raw, field)}"

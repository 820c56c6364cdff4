"""One Cloud TPU node or queued resource, over the REST API. Every call has a deadline.

The google-cloud-tpu client supplies the credentials and the endpoint. Its message types are not used, since they drop
every setting that is newer than the client.
"""

from __future__ import annotations

import datetime
import importlib
import re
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
# The fields that the service fills in. All others are settings, including any that it adds later.
_OUTPUT = {"name", "id", "state", "createTime", "apiVersion", "queuedResource", "multisliceNode"}
_OUTPUT |= {"health", "healthDescription", "symptoms", "networkEndpoints", "upcomingMaintenance"}
_FREE_KEYS = ("labels", "metadata")  # The keys of these are the user's, and no field names.
_REFUSALS = (400, 401, 403)
_RPC_REFUSALS = (3, 7, 16)  # The same in an operation: invalid argument, permission denied, unauthenticated.


class CallFailed(Exception):
    """A request failed. `refused` means that the service understood it, and will give the same answer again."""

    def __init__(self, message: str, refused: bool = False, status: int | None = None) -> None:
        super().__init__(message)
        self.refused, self.status = refused, status


class TpuState(NamedTuple):
    state: str  # For people.
    action: Action
    settings: dict[str, Any] | None = None  # What would create it again, as the service's JSON.
    advice: str = "Start it, or create it again, then rerun this command."  # For Action.STOP.


class TpuApi:
    def __init__(self, name: str) -> None:
        match = _NAME.fullmatch(name)
        if match is None:
            fix = "Write projects/PROJECT/locations/ZONE/nodes/NAME, or queuedResources in place of nodes."
            arguments.refuse("--cloud-tpu", name, "not the full name of a TPU", fix)
        self.name = name
        self._collection, self._queued, self._id = f"{match[1]}/{match[2]}", match[2] == "queuedResources", match[3]
        client = require("google.cloud.tpu_v2", extra="cloud", feature="--cloud-tpu")
        try:
            self._transport = bounded(lambda: client.TpuClient(transport="rest")).transport
        except CallFailed as error:
            fix = "Sign in, as with: gcloud auth application-default login"
            arguments.refuse("--cloud-tpu", name, f"no client for it could be made ({error})", fix)

    def read(self) -> TpuState:
        try:
            reply = self._request("GET", self.name)
        except CallFailed as error:
            if error.status == 404:
                return TpuState(states.MISSING, Action.STOP, advice="Check the name, or create the TPU.")
            raise
        # The service may give the project's number for its id.
        if str(reply.get("name")).split("/")[2:] != self.name.split("/")[2:]:
            raise CallFailed(f"the reply is about {reply.get('name')!r}")
        return _queued_reading(reply) if self._queued else _node_reading(reply)

    def delete(self) -> str | None:
        """Returns the operation's name. Without `force`, a queued resource that has running nodes is refused."""
        return _unfinished(self._request("DELETE", self.name))

    def create(self, settings: dict[str, Any]) -> str | None:
        """Returns the operation's name."""
        query = {"queuedResourceId" if self._queued else "nodeId": self._id}
        return _unfinished(self._request("POST", self._collection, params=query, json=_without_past_times(settings)))

    def is_done(self, operation: str) -> bool:
        """Raises CallFailed if the operation failed."""
        return _unfinished(self._request("GET", operation)) is None

    def _request(self, method: str, name: str, **content: Any) -> dict[str, Any]:
        def send() -> dict[str, Any]:
            url = f"{self._transport._host}/v2/{name}"
            response = self._transport._session.request(method, url, timeout=CALL_SECONDS, **content)
            if response.status_code >= 400:
                raise importlib.import_module("google.api_core.exceptions").from_http_response(response)
            return dict(response.json())

        return bounded(send)


def bounded(function: Callable[[], T]) -> T:
    """Return `function()`, or raise CallFailed. The client's timeout misses credentials, and a reply that trickles."""
    try:
        return call_with_deadline(function, CALL_SECONDS, phase="Cloud TPU")
    except StallError:
        raise CallFailed(f"no reply within {CALL_SECONDS:g} s") from None
    except Exception as error:
        status = getattr(error, "code", None)
        raise CallFailed(f"{type(error).__name__}: {error}", status in _REFUSALS, status) from error


def with_json_names(settings: Any) -> Any:
    """Settings with the client's field names, such as runtime_version, in the service's form: runtimeVersion."""
    if isinstance(settings, list):
        return [with_json_names(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        re.sub("_(.)", lambda letter: letter[1].upper(), key): value if key in _FREE_KEYS else with_json_names(value)
        for key, value in settings.items()
    }


def _unfinished(operation: dict[str, Any]) -> str | None:
    """The operation's name, or None once it has succeeded. Its metadata, whose type varies, is not read."""
    error = operation.get("error")
    if error:
        raise CallFailed(error.get("message", str(error)), refused=error.get("code") in _RPC_REFUSALS)
    return None if operation.get("done") else operation.get("name")


def _node_reading(node: dict[str, Any]) -> TpuState:
    state = str(node.get("state", "STATE_UNSPECIFIED"))
    action = states.node_action(state)
    if action is not Action.RECREATE:
        return TpuState(state, action)
    if node.get("queuedResource"):
        return TpuState(state, Action.STOP, advice=f"It belongs to {node['queuedResource']}: pass that name instead.")
    settings = _node_settings(node)
    return _recreatable(state, settings, [settings])


def _queued_reading(resource: dict[str, Any]) -> TpuState:
    details = resource.get("state", {})
    state, initiator = str(details.get("state", "STATE_UNSPECIFIED")), details.get("stateInitiator", "nobody known")
    action = states.queued_action(state, initiator)
    if state == "SUSPENDED":
        state += f" by {initiator}"
    failure = details.get("failedData", {}).get("error", {}).get("message")
    if failure:
        state += f" ({failure})"
    if action is not Action.RECREATE:
        return TpuState(state, action)
    settings = {key: value for key, value in resource.items() if key not in _OUTPUT}
    specs = settings.get("tpu", {}).get("nodeSpec", [])
    for spec in specs:
        spec["node"] = _node_settings(spec.get("node", {}))
    return _recreatable(state, settings, [spec["node"] for spec in specs])


def _recreatable(state: str, settings: dict[str, Any], nodes: list[dict[str, Any]]) -> TpuState:
    if nodes and all(
        "runtimeVersion" in node and {"acceleratorType", "acceleratorConfig"} & set(node) for node in nodes
    ):
        return TpuState(state, Action.RECREATE, settings)
    return TpuState(f"{state}, in a reply that lacks its settings", Action.ASK_AGAIN)


def _node_settings(node: dict[str, Any]) -> dict[str, Any]:
    """A reply describes some things twice, and a request may give only one of each pair."""
    settings = {key: value for key, value in node.items() if key not in _OUTPUT and value not in ("", [])}
    if "acceleratorType" in settings:
        # A type names the chips, but only a topology says how they are laid out in three dimensions.
        has_shape = settings.get("acceleratorConfig", {}).get("topology", "").count("x") == 2
        settings.pop("acceleratorType" if has_shape else "acceleratorConfig", None)
    if "networkConfig" in settings:
        settings.pop("networkConfig" if len(settings.get("networkConfigs", [])) > 1 else "networkConfigs", None)
    if not settings.get("cidrBlock", "").endswith("/29"):  # A request takes no other size.
        settings.pop("cidrBlock", None)
    return settings


def _without_past_times(settings: dict[str, Any]) -> dict[str, Any]:
    """A request that is valid only until a time that has passed would fail at once. The service gives times in UTC."""
    policy = settings.get("queueingPolicy", {})
    until = policy.get("validUntilTime") or policy.get("validInterval", {}).get("endTime")
    has_passed = until and until < datetime.datetime.now(datetime.timezone.utc).isoformat()
    return {key: value for key, value in settings.items() if not (has_passed and key == "queueingPolicy")}

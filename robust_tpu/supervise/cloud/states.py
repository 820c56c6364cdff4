"""What the description of a Cloud TPU (API v2) calls for, and which settings would create it again. No I/O."""

from __future__ import annotations

import enum
import re
from typing import Any, Dict, NamedTuple

Json = Dict[str, Any]


class Action(enum.Enum):
    """The values complete the sentence "Would ..." of a dry run."""

    RUN = "run the command"
    WAIT = "wait"
    RECREATE = "save its settings, delete it, and create it again"
    CREATE = "create it from the saved settings"
    STOP = "stop"
    ASK_AGAIN = "ask again"


class TpuState(NamedTuple):
    description: str  # For people, as in "SUSPENDED by USER".
    action: Action
    settings: Json | None = None  # What would create the TPU again, as the service's JSON.
    advice: str = "Start it, or create it again, then rerun this command."  # For Action.STOP.


NOT_FOUND = TpuState("not found", Action.STOP, advice="Check the name, or create the TPU.")

_NODE_ACTIONS = {
    "READY": Action.RUN,
    "CREATING": Action.WAIT,
    "STARTING": Action.WAIT,
    "RESTARTING": Action.WAIT,
    "REIMAGING": Action.WAIT,
    "REPAIRING": Action.WAIT,
    "STOPPING": Action.WAIT,
    "DELETING": Action.WAIT,
    "HIDING": Action.WAIT,
    "UNHIDING": Action.WAIT,
    "PREEMPTED": Action.RECREATE,
    "TERMINATED": Action.RECREATE,
    "STOPPED": Action.STOP,
    "HIDDEN": Action.STOP,
    "UNKNOWN": Action.STOP,
}
_QUEUED_RESOURCE_ACTIONS = {
    "ACTIVE": Action.RUN,
    "CREATING": Action.WAIT,
    "ACCEPTED": Action.WAIT,
    "WAITING_FOR_RESOURCES": Action.WAIT,
    "PROVISIONING": Action.WAIT,
    "SUSPENDING": Action.WAIT,
    "DELETING": Action.WAIT,
    "SUSPENDED by SERVICE": Action.RECREATE,
    "SUSPENDED by USER": Action.STOP,
    "FAILED": Action.STOP,
}
# The fields that the service fills in. All others are settings, including any that it adds later.
_OUTPUT_FIELDS = {
    "apiVersion",
    "createTime",
    "health",
    "healthDescription",
    "id",
    "multisliceNode",
    "name",
    "networkEndpoints",
    "queuedResource",
    "state",
    "symptoms",
    "upcomingMaintenance",
}
_FIELDS_WITH_USER_KEYS = ("labels", "metadata")


def of_node(node: Json) -> TpuState:
    description = str(node.get("state", "STATE_UNSPECIFIED"))
    action = _NODE_ACTIONS.get(description, Action.ASK_AGAIN)
    if action is not Action.RECREATE:
        return TpuState(description, action)
    owner = node.get("queuedResource")
    if owner:
        return TpuState(description, Action.STOP, advice=f"It belongs to {owner}: pass that name instead.")
    settings = _node_settings(node)
    return _recreate_if_complete(description, settings, nodes=[settings])


def of_queued_resource(resource: Json) -> TpuState:
    details = resource.get("state", {})
    description = str(details.get("state", "STATE_UNSPECIFIED"))
    if description == "SUSPENDED":
        initiator = details.get("stateInitiator", "nobody known")
        description += f" by {initiator}"
    action = _QUEUED_RESOURCE_ACTIONS.get(description, Action.ASK_AGAIN)
    failure = details.get("failedData", {}).get("error", {}).get("message")
    if failure:
        description += f" ({failure})"
    if action is not Action.RECREATE:
        return TpuState(description, action)

    settings = {key: value for key, value in resource.items() if key not in _OUTPUT_FIELDS}
    node_specs = settings.get("tpu", {}).get("nodeSpec", [])
    for spec in node_specs:
        spec["node"] = _node_settings(spec.get("node", {}))
    return _recreate_if_complete(description, settings, nodes=[spec["node"] for spec in node_specs])


def with_json_names(settings: Any) -> Any:
    """Settings with the client's field names, such as runtime_version, in the service's form: runtimeVersion."""
    if isinstance(settings, list):
        return [with_json_names(item) for item in settings]
    if not isinstance(settings, dict):
        return settings
    renamed = {}
    for key, value in settings.items():
        json_name = re.sub("_(.)", lambda match: match[1].upper(), key)
        if key in _FIELDS_WITH_USER_KEYS:
            renamed[json_name] = value
        else:
            renamed[json_name] = with_json_names(value)
    return renamed


def _recreate_if_complete(description: str, settings: Json, nodes: list[Json]) -> TpuState:
    """A TPU must not be deleted unless the settings of its `nodes` are enough to create it again."""
    if nodes and all(_has_required_settings(node) for node in nodes):
        return TpuState(description, Action.RECREATE, settings)
    return TpuState(f"{description}, in a reply that lacks its settings", Action.ASK_AGAIN)


def _has_required_settings(node: Json) -> bool:
    has_accelerator = "acceleratorType" in node or "acceleratorConfig" in node
    return has_accelerator and "runtimeVersion" in node


def _node_settings(node: Json) -> Json:
    """The body of a request for such a node. A reply describes some things twice, and a request may do so only once."""
    settings = {key: value for key, value in node.items() if key not in _OUTPUT_FIELDS and value not in ("", [])}
    if "acceleratorType" in settings:
        # A type names the chips, but only a topology says how they are laid out in three dimensions.
        topology = settings.get("acceleratorConfig", {}).get("topology", "")
        if topology.count("x") == 2:
            del settings["acceleratorType"]
        else:
            settings.pop("acceleratorConfig", None)
    if "networkConfig" in settings:
        if len(settings.get("networkConfigs", [])) > 1:
            del settings["networkConfig"]
        else:
            settings.pop("networkConfigs", None)
    if not settings.get("cidrBlock", "").endswith("/29"):  # A request takes no other size.
        settings.pop("cidrBlock", None)
    return settings

"""What each state of a Cloud TPU (API v2) calls for. No I/O."""

from __future__ import annotations

import enum


class Action(enum.Enum):
    RUN = "run the command"
    WAIT = "wait"
    RECREATE = "save its settings, delete it, and create it again"
    CREATE = "create it from the saved settings"
    STOP = "stop"
    ASK_AGAIN = "ask again"


MISSING = "not found"

_NODE = {
    Action.RUN: "READY",
    Action.WAIT: "CREATING STARTING RESTARTING REIMAGING REPAIRING STOPPING DELETING HIDING UNHIDING",
    Action.RECREATE: "PREEMPTED TERMINATED",
    Action.STOP: "STOPPED HIDDEN UNKNOWN",
}
_QUEUED = {
    Action.RUN: "ACTIVE",
    Action.WAIT: "CREATING ACCEPTED WAITING_FOR_RESOURCES PROVISIONING SUSPENDING DELETING",
    Action.STOP: "FAILED",
}
_SUSPENDED_BY = {"SERVICE": Action.RECREATE, "USER": Action.STOP}


def node_action(state: str) -> Action:
    return _look_up(_NODE, state)


def queued_action(state: str, initiator: str) -> Action:
    if state == "SUSPENDED":
        return _SUSPENDED_BY.get(initiator, Action.ASK_AGAIN)
    return _look_up(_QUEUED, state)


def _look_up(table: dict[Action, str], state: str) -> Action:
    return next((action for action, states in table.items() if state in states.split()), Action.ASK_AGAIN)

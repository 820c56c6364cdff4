"""One Cloud TPU node or queued resource, over the REST API. Every call has a deadline.

The google-cloud-tpu client supplies the credentials and the endpoint. Its message types are not used, since they drop
every setting that is newer than the client.
"""

from __future__ import annotations

import datetime
import importlib
import re
from typing import Any, Callable, TypeVar

from ...base import arguments
from ...base.blocking import call_with_deadline
from ...base.extras import require
from ...errors import StallError
from . import states
from .states import Json, TpuState

T = TypeVar("T")
CALL_SECONDS = 60.0
_TPU_NAME = re.compile(
    r"(?P<parent>projects/[\w.:-]+/locations/[\w-]+)/(?P<kind>nodes|queuedResources)/(?P<id>\w[\w-]*)", re.ASCII
)
_HTTP_REFUSALS = (400, 401, 403)
_RPC_REFUSALS = (3, 7, 16)  # The same in an operation: invalid argument, permission denied, unauthenticated.


class CallFailed(Exception):
    """A request failed. `refused` means that the service understood it, and will give the same answer again."""

    def __init__(self, message: str, refused: bool = False, status: int | None = None) -> None:
        super().__init__(message)
        self.refused = refused
        self.status = status


class TpuApi:
    """Reads, deletes and creates the TPU called `name`. A method raises CallFailed if its request fails."""

    def __init__(self, name: str) -> None:
        match = _TPU_NAME.fullmatch(name)
        if match is None:
            fix = "Write projects/PROJECT/locations/ZONE/nodes/NAME, or queuedResources in place of nodes."
            arguments.refuse("--cloud-tpu", name, "not the full name of a TPU", fix)
        self.name = name
        self._collection = f"{match['parent']}/{match['kind']}"
        self._is_queued_resource = match["kind"] == "queuedResources"
        self._id = match["id"]
        tpu_v2 = require("google.cloud.tpu_v2", extra="cloud", feature="--cloud-tpu")
        try:
            client = checked_call(lambda: tpu_v2.TpuClient(transport="rest"))
        except CallFailed as error:
            fix = "Sign in, as with: gcloud auth application-default login"
            arguments.refuse("--cloud-tpu", name, f"no client for it could be made ({error})", fix)
        self._transport = client.transport

    def read(self) -> TpuState:
        try:
            reply = self._request("GET", self.name)
        except CallFailed as error:
            if error.status == 404:
                return states.NOT_FOUND
            raise
        # The service may name the project by its number instead of its id.
        if _without_project(str(reply.get("name"))) != _without_project(self.name):
            raise CallFailed(f"the reply is about {reply.get('name')!r}")
        if self._is_queued_resource:
            return states.of_queued_resource(reply)
        return states.of_node(reply)

    def delete(self) -> str | None:
        """Returns the name of the operation, or None if it is done already.

        `force` is not sent, so the service refuses to delete a queued resource that has running nodes.
        """
        return _pending_name(self._request("DELETE", self.name))

    def create(self, settings: Json) -> str | None:
        """Returns the name of the operation, or None if it is done already."""
        id_parameter = "queuedResourceId" if self._is_queued_resource else "nodeId"
        body = _without_expired_policy(settings)
        return _pending_name(self._request("POST", self._collection, params={id_parameter: self._id}, json=body))

    def is_done(self, operation: str) -> bool:
        """Raises CallFailed if the operation has failed."""
        return _pending_name(self._request("GET", operation)) is None

    def _request(self, method: str, name: str, **content: Any) -> Json:
        def send() -> Json:
            url = f"{self._transport._host}/v2/{name}"
            response = self._transport._session.request(method, url, timeout=CALL_SECONDS, **content)
            if response.status_code >= 400:
                exceptions = importlib.import_module("google.api_core.exceptions")
                raise exceptions.from_http_response(response)
            return dict(response.json())

        return checked_call(send)


def checked_call(function: Callable[[], T]) -> T:
    """Return `function()`, or raise CallFailed if it fails or takes too long.

    The client's own timeout covers neither the fetching of credentials nor a reply that trickles in.
    """
    try:
        return call_with_deadline(function, CALL_SECONDS, phase="Cloud TPU")
    except StallError:
        raise CallFailed(f"no reply within {CALL_SECONDS:g} s") from None
    except Exception as error:
        status = getattr(error, "code", None)
        raise CallFailed(f"{type(error).__name__}: {error}", status in _HTTP_REFUSALS, status) from error


def _without_project(name: str) -> list[str]:
    return name.split("/")[2:]


def _pending_name(operation: Json) -> str | None:
    """The operation's name, or None once it has succeeded. Its metadata, whose type varies, is not read."""
    error = operation.get("error")
    if error:
        raise CallFailed(error.get("message", str(error)), refused=error.get("code") in _RPC_REFUSALS)
    if operation.get("done"):
        return None
    return operation.get("name")


def _without_expired_policy(settings: Json) -> Json:
    """A request whose queueing policy is valid only until a time that has passed would fail at once."""
    policy = settings.get("queueingPolicy", {})
    valid_until = policy.get("validUntilTime") or policy.get("validInterval", {}).get("endTime")
    now = datetime.datetime.now(datetime.timezone.utc).isoformat()  # The service's times are in UTC too.
    if valid_until and valid_until < now:
        return {key: value for key, value in settings.items() if key != "queueingPolicy"}
    return settings

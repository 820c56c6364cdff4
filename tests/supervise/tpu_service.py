"""A stand-in for the Cloud TPU service on loopback, for the real client.

Every request body is parsed strictly as the client's own message type, and held to what that type's documentation
says about required, output-only and exclusive fields.
"""

import functools
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from google.cloud import tpu_v2
from google.protobuf import json_format

from tests.support.bucket import QuietServer

from .tpu_client import client

PARENT = "projects/p/locations/z"
_KINDS = {"nodes": (tpu_v2.Node, "nodeId"), "queuedResources": (tpu_v2.QueuedResource, "queuedResourceId")}
_NEWER_FIELD = "bootDiskConfig"  # The service has it, and the client's types do not.
_METADATA = {"@type": "type.googleapis.com/google.cloud.common.OperationMetadata", "verb": "create"}


def documented(message_type, marker):
    """The fields whose description begins with `marker`."""
    return set(re.findall(rf"^ *(\w+) \(.*\):\n *{marker}\.", message_type.__doc__, re.MULTILINE))


def as_json(message):
    """As the service writes it, with no field that has its default value."""
    return json_format.MessageToDict(type(message).pb(message))


class TpuService:
    """`resources` maps names to JSON. `before(method, name)` may block, or return (status, body) to answer with."""

    def __init__(self):
        self.resources = {}
        self.requests = []  # (method, name)
        self.created = []
        self.bodies = []  # The same, as JSON.
        self.violations = []
        self.before = lambda method, name: None
        self.operation_errors = []  # Each fails one creation.
        self._operations = {}
        self._pending = []
        self._server = QuietServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.client = functools.partial(client, self.host)

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop()
        assert not self.violations

    @property
    def changes(self):
        return [request for request in self.requests if request[0] != "GET"]

    def answer(self, method, url, body):
        parts = urlsplit(url)
        name = parts.path[len("/v2/") :]
        query = dict(parse_qsl(parts.query))
        self.requests.append((method, name))
        if "force" in query:
            self.violations.append("a forced deletion")
        reply = self.before(method, name)
        self._advance()
        if reply:
            return reply
        if method == "POST":
            return self._create(name, query, body)
        if name in self._operations:
            return 200, self._operations[name]
        if name not in self.resources:
            return error(404)
        if method == "DELETE":
            self._set_state(name, "DELETING")
            return self._start(lambda: self.resources.pop(name))
        return 200, self.resources[name]

    def _create(self, collection, query, body):
        message_type, id_field = _KINDS[collection.rpartition("/")[2]]
        name = f"{collection}/{query[id_field]}"
        if name in self.resources:
            return error(409)
        try:
            known = json.loads(body, object_hook=lambda fields: {k: v for k, v in fields.items() if k != _NEWER_FIELD})
            message = message_type.from_json(json.dumps(known), ignore_unknown_fields=False)
            _check(message)
        except Exception as violation:
            self.violations.append(violation)
            return error(400)
        if self.operation_errors:
            return self._start(_do_nothing, error=self.operation_errors.pop())
        self.created.append(message)
        self.bodies.append(json.loads(body))
        self.resources[name] = {**as_json(message), "name": name}
        self._set_state(name, "CREATING")
        ready = "READY" if message_type is tpu_v2.Node else "ACTIVE"
        return self._start(lambda: self._set_state(name, ready))

    def _set_state(self, name, state):
        self.resources[name]["state"] = state if "/nodes/" in name else {"state": state}

    def _start(self, finish, **result):
        name = f"{PARENT}/operations/{len(self._operations)}"
        self._operations[name] = {"name": name, "metadata": _METADATA}

        def mark_done():
            self._operations[name].update(result, done=True)

        self._pending += [_do_nothing, _do_nothing, finish, mark_done]
        return 200, self._operations[name]

    def _advance(self):
        """Time passes with each request, so an operation is done a few requests later."""
        if self._pending:
            self._pending.pop(0)()


def _do_nothing():
    pass


def error(status):
    return status, {"error": {"code": status, "message": "The stand-in says no."}}


def _check(message):
    given = {field.name for field, _ in type(message).pb(message).ListFields()}
    assert not given & documented(type(message), "Output only"), given
    assert documented(type(message), "Required") <= given, given
    assert not {"network_config", "network_configs"} <= given, given
    if isinstance(message, tpu_v2.QueuedResource):
        for spec in message.tpu.node_spec:
            _check(spec)
            _check(spec.node)


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.server.service.answer(self.command, self.path, body)
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = _serve

    def log_message(self, *_):
        pass

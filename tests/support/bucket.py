"""A Cloud Storage emulator on loopback, for gcsfs and for TensorFlow's gs:// plugin.

    with Bucket(latency=0.03) as bucket:
        bucket.objects["corpus/a.txt"] = b"a b c"        # gs://<bucket.name>/corpus/a.txt
        bucket.serve_gcsfs(monkeypatch)                  # gcsfs, here and in children
        python(script, bucket.url("corpus"), env=bucket.tensorflow_env())     # TensorFlow too, in a child

TensorFlow's built-in gs:// client cannot be pointed anywhere, and is chosen at import. So never hand a gs:// path to
TensorFlow in the test's own process, nor in a child without `tensorflow_env()`.
"""

import base64
import hashlib
import importlib.util
import itertools
import json
import math
import os
import re
import sys
import threading
import time
import uuid
from collections import namedtuple
from collections.abc import MutableMapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

Request = namedtuple("Request", "time operation name")
Reply = namedtuple("Reply", "status body headers", defaults=(b"", {}))
Blob = namedtuple("Blob", "content generation")  # The generation is the time of writing, in microseconds.

_PERMISSIONS = {
    "bucket": set(),
    "list": {"list"},
    "stat": {"get"},
    "read": {"get"},
    "start upload": {"create"},
    "write": {"create"},
    "copy": {"get", "create"},
    "delete": {"delete"},
}
NO_PLUGIN = Path(__file__).with_name("no_gcs_plugin")
_PIECE = 4096  # TensorFlow's plugin corrupts its heap unless a download comes in small HTTP chunks, with a length.


class Objects(MutableMapping):
    """Object names to their content. Every write makes a new generation."""

    def __init__(self):
        self.blobs = {}

    def __getitem__(self, name):
        return self.blobs[name].content

    def __setitem__(self, name, content):
        self.blobs[name] = Blob(bytes(content), time.time_ns() // 1000)

    def __delitem__(self, name):
        del self.blobs[name]

    def __iter__(self):
        return iter(sorted(self.blobs.copy()))

    def __len__(self):
        return len(self.blobs)


class Bucket:
    """One bucket in memory, served inside `with`.

    `requests` logs each operation: bucket, list, stat, read, start upload, write, copy or delete.
    `before`, if set, is called with each Request first. It may block, or return an HTTP status to fail with.
    `permissions` are those of every client. As in the service, replacing an object needs "delete" too, and a second
    write to an object within a second fails with 429.
    """

    def __init__(self, latency=0.0):
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.latency = latency
        self.objects = Objects()
        self.requests = []
        self.before = None
        self.permissions = {"get", "list", "create", "delete"}
        self._written_at = {}
        self._uploads = {}
        self._lock = threading.Lock()
        self._server = QuietServer(("127.0.0.1", 0), _Handler)
        self._server.bucket = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop()

    def empty(self):
        """Make it like a new one, in which no object has been written within the last second."""
        self.objects.clear()
        self._written_at.clear()

    def url(self, name=""):
        return f"gs://{self.name}/{name}".rstrip("/")

    def gcsfs_env(self):
        """The variables that point gcsfs here, with no credentials."""
        return {
            "STORAGE_EMULATOR_HOST": self.endpoint,
            "FSSPEC_GS_TOKEN": "anon",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # That client also speaks gRPC.
            "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent",  # Any other Google client fails before it connects.
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
        }

    def serve_gcsfs(self, monkeypatch):
        """Point gcsfs here for one test, in this process and its children."""
        import fsspec.config

        for name, value in self.gcsfs_env().items():
            monkeypatch.setenv(name, value)
        for protocol in ("gs", "gcs"):
            monkeypatch.setitem(fsspec.config.conf, protocol, {"token": "anon", "skip_instance_cache": True})

    def tensorflow_env(self):
        """A whole environment for a child in which gcsfs, TFDS and TensorFlow find gs:// here. Not for TensorFlow 1.

        Where the plugin is not installed, TFDS's paths use gcsfs, and TensorFlow itself knows no gs:// at all.
        The plugin cannot rename a folder.
        """
        env = dict(os.environ, **self.gcsfs_env(), TF_USE_MODULAR_FILESYSTEM="1")
        env.update(CLOUD_STORAGE_EMULATOR_ENDPOINT=self.endpoint, CLOUD_STORAGE_TESTBENCH_ENDPOINT=self.endpoint)
        # The plugin crashes unless all of these are set. The values are TensorFlow's defaults.
        env.update(GCS_READ_CACHE_BLOCK_SIZE_MB="64", GCS_READ_CACHE_MAX_SIZE_MB="0", GCS_READ_CACHE_MAX_STALENESS="0")
        env.update(GCS_STAT_CACHE_MAX_AGE="5", GCS_STAT_CACHE_MAX_ENTRIES="1024")
        if importlib.util.find_spec("tensorflow_io_gcs_filesystem") is None:
            env["EPATH_USE_TF"] = "0"
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(NO_PLUGIN), env.get("PYTHONPATH")]))
        return env

    def answer(self, method, url, headers, body):
        call = _Call(method, dict(parse_qsl(urlsplit(url).query)), headers, body)
        bucket, operation, name, act = self._route(call, [unquote(part) for part in urlsplit(url).path.split("/")[1:]])
        request = Request(time.time(), operation, name)
        self.requests.append(request)
        time.sleep(self.latency)
        status = self.before(request) if self.before else None
        if status or bucket != self.name:
            return _error(status or 404)
        if not _PERMISSIONS[operation] <= self.permissions:
            return _forbidden()
        with self._lock:
            if operation in ("stat", "read", "copy", "delete") and name not in self.objects:
                return _error(404)
            return act(name, call)

    def _route(self, call, path):
        if path[0] == "resume":
            return self.name, "write", self._uploads[path[1]][0], lambda *_: self._resume(path[1], call)
        if path[0] == "upload":
            return self._route_upload(call, path[4])
        if path[0] == "download":
            return path[4], "read", path[6], self._read
        if path[0] != "storage":  # The XML API.
            name = "/".join(path[1:])
            return (path[0], "read", name, self._read) if call.method == "GET" else (path[0], "write", name, self._put)
        return (path[3], *self._route_json(call, path[4:]))

    def _route_json(self, call, path):
        if not path or path[0] != "o":
            return "bucket", "", lambda *_: _json({"kind": "storage#bucket", "name": self.name, "id": self.name})
        if not any(path[1:]):
            return "list", call.query.get("prefix", ""), self._list
        if len(path) > 2:
            return "copy", path[1], lambda name, _: self._copy(name, path[-1], move=path[2] == "moveTo")
        if call.method == "DELETE":
            return "delete", path[1], self._delete
        if call.query.get("alt") == "media":
            return "read", path[1], self._read
        return "stat", path[1], lambda name, _: _json(self._describe(name))

    def _route_upload(self, call, bucket):
        kind, name = call.query["uploadType"], call.query.get("name")
        if kind == "resumable":
            return bucket, "start upload", name or json.loads(call.body)["name"], self._start_upload
        if kind == "multipart":
            metadata, call.body = _split_multipart(call)
            name = name or json.loads(metadata)["name"]
        return bucket, "write", name, self._put

    def _describe(self, name):
        content, generation = self.objects.blobs[name]
        when = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(generation // 10**6)) + f".{generation % 10**6:06}Z"
        digest = base64.b64encode(hashlib.md5(content).digest()).decode()
        return {
            "kind": "storage#object",
            "bucket": self.name,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "metageneration": "1",
            "md5Hash": digest,
            "etag": str(generation),
            **dict.fromkeys(["updated", "timeCreated", "timeStorageClassUpdated"], when),
        }

    def _list(self, prefix, call):
        delimiter, start, end = (call.query.get(key, "") for key in ("delimiter", "startOffset", "endOffset"))
        folders, names = set(), set()
        for name in self.objects:
            if name.startswith(prefix) and name >= start and (not end or name < end):
                head, found, _ = name[len(prefix) :].partition(delimiter) if delimiter else ("", "", "")
                (folders if found else names).add(prefix + head + found if found else name)
        rest = sorted(key for key in folders | names if key > call.query.get("pageToken", ""))
        page = rest[: min(int(call.query.get("maxResults", 1000)), 1000)]
        listing = {
            "items": [self._describe(key) for key in page if key in names],
            "prefixes": [key for key in page if key in folders],
            "nextPageToken": page[-1] if len(rest) > len(page) else None,
        }
        return _json({"kind": "storage#objects", **{key: value for key, value in listing.items() if value}})

    def _read(self, name, call):
        content, generation = self.objects.blobs[name]
        headers = {"x-goog-generation": generation}
        if "gcloud-cpp" in call.headers.get("User-Agent", ""):
            headers["Transfer-Encoding"] = "chunked"
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", call.headers.get("Range", ""))
        if not wanted:
            return Reply(200, content, headers)
        first = int(wanted[1]) if wanted[1] else max(len(content) - int(wanted[2]), 0)
        part = content[first : int(wanted[2]) + 1 if wanted[1] and wanted[2] else None]
        if not part:
            return _error(416, "Request range not satisfiable")
        return Reply(206, part, {**headers, "Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(content)}"})

    def _put(self, name, call):
        expected = call.query.get("ifGenerationMatch") or call.headers.get("x-goog-if-generation-match")
        if expected and int(expected) != self.objects.blobs.get(name, Blob(b"", 0)).generation:
            return _error(412, "At least one of the pre-conditions you specified did not hold.")
        refusal = self._refusal_to_write(name)
        if refusal:
            return refusal
        self.objects[name] = call.body
        return _json(self._describe(name))

    def _refusal_to_write(self, name):
        if name in self.objects and "delete" not in self.permissions:
            return _forbidden()
        if time.monotonic() - self._written_at.get(name, -math.inf) < 1:
            return _error(429, f"The object {name} exceeded the rate limit for object mutation operations.")
        self._written_at[name] = time.monotonic()
        return None

    def _start_upload(self, name, call):
        token = uuid.uuid4().hex
        self._uploads[token] = name, _Call(call.method, call.query, call.headers, bytearray())
        return Reply(200, headers={"Location": f"{self.endpoint}/resume/{token}"})

    def _resume(self, token, call):
        name, upload = self._uploads[token]
        if call.method == "DELETE":
            return Reply(204)
        first, total = re.fullmatch(r"bytes (\d*).*/(.+)", call.headers.get("Content-Range", "bytes 0/0")).groups()
        if first:
            upload.body[int(first) :] = call.body
        if total == "*" or len(upload.body) < int(total):
            return Reply(308, headers={"Range": f"bytes=0-{len(upload.body) - 1}"} if upload.body else {})
        return self._put(name, upload)

    def _copy(self, source, target, move):
        refusal = _forbidden() if move and "delete" not in self.permissions else self._refusal_to_write(target)
        if refusal:
            return refusal
        self.objects[target] = self.objects.pop(source) if move else self.objects[source]
        resource = self._describe(target)
        sizes = dict.fromkeys(["totalBytesRewritten", "objectSize"], resource["size"])
        return _json(resource if move else {"done": True, "resource": resource, **sizes})

    def _delete(self, name, _):
        del self.objects[name]
        return Reply(204)


class _Call:
    def __init__(self, method, query, headers, body):
        self.method, self.query, self.headers, self.body = method, query, headers, body


def _json(value, status=200):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


def _error(status, message="The emulator says no."):
    return _json({"error": {"code": status, "message": message}}, status)


def _forbidden():
    return _error(403, "Provided scope(s) are not authorized")


def _split_multipart(call):
    """The metadata and the content of an upload. gcsfs ends its lines with LF, and other clients with CRLF."""
    boundary = b"--" + call.headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
    newline = b"\r\n" if call.body.lstrip().startswith(boundary + b"\r\n") else b"\n"
    parts = (newline + call.body).split(newline + boundary)[1:3]
    return [part.partition(newline * 2)[2] for part in parts]


class QuietServer(ThreadingHTTPServer):
    """A server whose clients may be killed at any moment."""

    request_queue_size = 128
    block_on_close = False

    def start(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(*arguments)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        status, body, headers = self.server.bucket.answer(self.command, self.path, self.headers, self._body())
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        if "Transfer-Encoding" in headers:
            pieces = [body[at : at + _PIECE] for at in range(0, len(body), _PIECE)]
            body = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _body(self):
        if self.headers.get("Transfer-Encoding") == "chunked":
            return b"".join(itertools.takewhile(bool, iter(self._chunk, None)))
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionAbortedError("the client died, and its object must not appear")
        return body

    def _chunk(self):
        return self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]

    def log_message(self, *_):
        pass

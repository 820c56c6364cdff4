"""A download server on loopback that fails as real ones do.

with Origin() as origin:
    url = origin.serve("a.tar.gz", content, faults=[status(503), cut(100)])     # The third request succeeds.
"""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler

from tests.support.bucket import QuietServer


class Origin:
    """`requests` logs each GET's file name and Range header."""

    def __init__(self):
        self.requests = []
        self.files = {}
        self.released = threading.Event()
        self._server = QuietServer(("127.0.0.1", 0), _Handler)
        self._server.origin = self

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self._server.stop()

    def url(self, name):
        return f"http://127.0.0.1:{self._server.server_port}/{name}"

    def serve(self, name, content, faults=(), ranges=True):
        """Each request meets the next of `faults`, until they run out."""
        self.files[name] = content, iter(faults), ranges
        return self.url(name)


def status(code, **headers):
    return lambda handler: handler.reply(code, b"", {k.replace("_", "-"): v for k, v in headers.items()})


def body(content, **headers):
    return lambda handler: handler.reply(200, content, {k.replace("_", "-"): v for k, v in headers.items()})


def cut(after):
    return lambda handler: handler.wfile.write(handler.begin()[:after])


def hang(after):
    """Send some bytes, and the rest only when `origin.released` is set."""

    def fault(handler):
        rest = handler.begin()
        handler.wfile.write(rest[:after])
        handler.server.origin.released.wait()
        handler.wfile.write(rest[after:])

    return fault


def trickle(pieces, pause):
    def fault(handler):
        rest = handler.begin()
        size = len(rest) // pieces + 1
        for at in range(0, len(rest), size):
            handler.server.origin.released.wait(pause)
            handler.wfile.write(rest[at : at + size])

    return fault


def _etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        origin, name = self.server.origin, self.path[1:]
        origin.requests.append((name, self.headers.get("Range")))
        if name not in origin.files:
            return self.reply(404, b"", {})
        self.content, faults, self.ranges = origin.files[name]
        return next(faults, cut(None))(self)

    def do_HEAD(self):
        file = self.server.origin.files.get(self.path[1:])
        return self.reply(200, b"", {"ETag": _etag(file[0])}) if file else self.reply(404, b"", {})

    def begin(self):
        """Send the headers of a good answer, and return its body."""
        tag, size = _etag(self.content), len(self.content)
        wanted = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        if not (wanted and self.ranges and self.headers.get("If-Range", tag) == tag):
            self.reply(200, b"", {"ETag": tag, "Content-Length": size})
            return self.content
        first = int(wanted[1])
        part = f"{first}-{size - 1}" if first < size else "*"
        headers = {"ETag": tag, "Content-Length": max(size - first, 0), "Content-Range": f"bytes {part}/{size}"}
        self.reply(206 if first < size else 416, b"", headers)
        return self.content[first:]

    def reply(self, code, content, headers):
        self.send_response(code)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass

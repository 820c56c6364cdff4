"""The status folder in a bucket: conditional writes, one write a second to an object, and faults."""

import collections

from robust_tpu.supervise.pod import operations

from . import history

_LATENCY = 0.05
File = collections.namedtuple("File", "content written_at")


class Folder:
    """`on_write` is told the name and the content of each write that lands."""

    def __init__(self, scheduler, chance, timeout, on_write):
        self.files = {}
        self.faults = []  # Each with the time at which it ends.
        self._scheduler = scheduler
        self._chance = chance
        self._timeout = timeout
        self._on_write = on_write

    def read(self, name):
        if name not in self.files:
            return None
        return self.files[name].content

    def request(self, host, request):
        is_write = isinstance(request, (operations.ReplaceFile, operations.TouchFile))
        fault = self._fault(host)
        max_seconds = 1.5 * self._timeout if fault == history.SLOW else _LATENCY
        seconds = self._chance.uniform(0, max_seconds)
        if seconds > self._timeout or (fault == history.LATE and is_write):
            self._scheduler.call(lambda: self._land_unseen(request), after=self._chance.uniform(0, 4 * self._timeout))
            yield min(seconds, self._timeout)
            raise TimeoutError("no answer")
        yield seconds
        if fault == history.FAIL:
            raise ConnectionError("503")
        if fault == history.DENY and is_write:
            raise OSError("403")
        answer = self._answer(request)
        yield _LATENCY
        return answer

    def _fault(self, host):
        """The kind of fault that this host's requests meet now, if any."""
        for fault, ends_at in self.faults:
            if self._scheduler.now < ends_at and fault.host in (None, host):
                return fault.kind
        return None

    def _land_unseen(self, request):
        if not self._is_too_soon(getattr(request, "name", "")):
            self._answer(request)

    def _is_too_soon(self, name):
        return name in self.files and self._scheduler.now - self.files[name].written_at < 1

    def _answer(self, request):
        if isinstance(request, operations.ListFiles):
            return {name: file.written_at for name, file in self.files.items()}
        if isinstance(request, operations.ReadFiles):
            return [self.read(name) for name in request.names]
        if isinstance(request, operations.ReplaceFile) and self.read(request.name) != request.old:
            return False
        if self._is_too_soon(request.name):
            raise ConnectionError("429")
        content = getattr(request, "new", b"")
        self.files[request.name] = File(content, self._scheduler.now)
        self._on_write(request.name, content)
        return True

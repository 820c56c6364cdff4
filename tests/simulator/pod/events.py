"""Processes as generators that yield the seconds for which they sleep."""

import heapq
import itertools


class Process:
    """Its threads stop together when it is frozen or killed."""

    def __init__(self):
        self.is_alive = True
        self.frozen_until = 0.0


class Scheduler:
    """Runs threads on a virtual clock."""

    def __init__(self):
        self.now = 0.0
        self._queue = []
        self._order = itertools.count()
        self._forever = Process()

    def clock(self):
        return self.now

    def start(self, thread, process=None, after=0.0):
        heapq.heappush(self._queue, (self.now + after, next(self._order), thread, process or self._forever))

    def call(self, function, after):
        def thread():
            function()
            yield from ()

        self.start(thread(), after=after)

    def run(self, until):
        """Returns whether every thread has ended by then."""
        while self._queue and self.now <= until:
            self.now, _, thread, process = heapq.heappop(self._queue)
            if not process.is_alive:
                continue
            if process.frozen_until > self.now:
                seconds = max(process.frozen_until - self.now, 1e-6)
            else:
                seconds = next(thread, None)  # None once the thread has ended.
            if seconds is not None:
                self.start(thread, process, after=seconds)
        return not self._queue

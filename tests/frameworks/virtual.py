"""The real implicit watchdog on a virtual clock. A test is the script: time passes only while it calls `work`."""

import collections
import sys
import threading
import traceback

from robust_tpu import StallError
from robust_tpu.base import heartbeat
from robust_tpu.base.messages import Heartbeat
from robust_tpu.watch import implicit, monitor, requested
from robust_tpu.watch.options import Options
from robust_tpu.watch.setbacks import setbacks
from tests.support import monitors

# In seconds: the step deadline, the long deadline, and a hang that outlasts both.
STEP = 10
LONG = 100
FOREVER = 400
_TICK_MILLISECONDS = 100
# These functions would log, start threads or send signals.
_SILENCED = """
    watch.monitor.reporting.start watch.pace.log_later watch.monitor.interrupt.interrupt
    watch.observers.last_resort.send
    watch.skipping.skip_detector.start watch.libraries.Libraries.add_evidence watch.diagnosis.is_debugging
"""


class Script:
    """What a script does, for the watchdog to see: `call`, `beat` and `work`. The monitor has no thread here."""

    def __init__(self, monkeypatch):
        self.watchdog = implicit.ImplicitWatchdog()
        self.call = self.watchdog.called
        self.phases = collections.Counter()  # How many ticks reported each phase.
        self.in_background = None  # Called on another thread, once a second.
        self._milliseconds = 0
        self._stack = []  # What the watchdog finds when it reads the stack.
        monitors.use_virtual_time(monkeypatch, lambda: self._milliseconds / 1000)
        monkeypatch.setattr(implicit.inspector, "read_frames", lambda thread: {thread: self._stack})
        monkeypatch.setattr(heartbeat, "_current", Heartbeat(0))
        monkeypatch.setattr(requested, "options", Options(STEP, LONG, grace=None))
        monkeypatch.setattr(requested, "uses_sessions", False)
        for name in _SILENCED.split():
            monkeypatch.setattr(f"robust_tpu.{name}", lambda *_: None)

    def close(self):
        self.watchdog.close()
        setbacks.forget()

    def beat(self, step=None, source=implicit.BEAT):
        self.watchdog.stepped(step, source)

    def work(self, seconds):
        """Let time pass in the caller's frame, and run the monitors' ticks. Raises StallError at a deadline."""
        frames = list(traceback.walk_stack(sys._getframe(1)))
        self._stack = [entry for entry in frames if "/tests/" in entry[0].f_code.co_filename]
        end = self._milliseconds + round(seconds * 1000)
        first_tick = self._milliseconds // _TICK_MILLISECONDS + 1
        last_tick = end // _TICK_MILLISECONDS
        for tick in range(first_tick, last_tick + 1):
            self._milliseconds = tick * _TICK_MILLISECONDS
            self._tick(tick)
        self._milliseconds = end

    def _tick(self, number):
        if self.in_background is not None and number % 10 == 0:
            thread = threading.Thread(target=self.in_background)
            thread.start()
            thread.join()
        for one in list(monitor.running.values()):
            one._tick()
            self.phases[heartbeat.current().liveness.phase] += 1
            one.check()


def stall_of(function, *args):
    """The phase in which the function stalls, and after how many seconds. None if it returns."""
    try:
        function(*args)
    except StallError as error:
        return error.report.phase, round(error.report.idle_seconds)
    return None

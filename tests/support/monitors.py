"""Real monitors on a virtual clock."""

from types import SimpleNamespace

from robust_tpu.base.deadline import AwakeClock
from robust_tpu.watch import escalation, monitor


def use_virtual_time(monkeypatch, now):
    """New monitors read the time from `now()`. They have no threads, and tick only when a test calls `_tick`."""
    no_thread = SimpleNamespace(start=int, is_alive=bool, ident=0)
    monkeypatch.setattr(monitor, "threads", SimpleNamespace(Thread=lambda **_: no_thread, reserve=int))
    monkeypatch.setattr(monitor, "AwakeClock", lambda: AwakeClock(source=now))
    monkeypatch.setattr(monitor, "thread_stacks", lambda *_: {})
    monkeypatch.setattr(escalation, "streak", escalation.Streak())

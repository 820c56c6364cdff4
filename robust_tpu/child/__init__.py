"""What runs inside a Python under `robust-tpu run` or `guard_all`, apart from the watchdog and the adapters.

`link.connect` is the entry point under the supervisor, and `auto.guard_all` without one. Both call `auto.install`. The
other modules report what an exit code would hide: an uncaught error, a preemption notice, and how the script ended.
"""

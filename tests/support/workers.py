"""A real TensorFlow gRPC worker on loopback, in a process that a test can kill or freeze."""

import subprocess
import sys

from . import loopback, processes

_SERVE = """
import os, sys, tensorflow as tf
server = tf.distribute.Server({"worker": [sys.argv[1]]})
print("ready", flush=True)
sys.stdin.read()
os._exit(0)
"""


class Worker:
    """`with Worker() as worker:` starts one at `worker.target`. After `kill`, `start` brings it back there."""

    def __init__(self):
        self.address = f"127.0.0.1:{loopback.free_port()}"
        self.target = f"grpc://{self.address}"
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        """Returns when it answers. Unless frozen, it ends when this process does."""
        self.kill()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, self.address],
            env=loopback.server_env(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self._process.stdout.readline() == b"ready\n", "the worker did not start"

    def kill(self):
        if self._process is not None:
            with self._process:
                self._process.kill()
            self._process = None

    def freeze(self):
        processes.freeze(self.pid)

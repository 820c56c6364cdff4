"""Runs many prepares for the price of one import of TensorFlow: each in a fork, which a test may kill."""

import contextlib
import json
import os
import signal
import subprocess
import sys

from tests.support.processes import started


class Forker:
    def __init__(self, process):
        self._process = process
        self.pid = None

    def run(self, **order):
        """Prepare toy, and return "ready", "killed" or the error. The order's keys are `_prepare`'s arguments."""
        print(json.dumps({"cache": os.environ["ROBUST_TPU_CACHE"], **order}), file=self._process.stdin, flush=True)
        self.pid = int(self._process.stdout.readline())
        return json.loads(self._process.stdout.readline())

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)


@contextlib.contextmanager
def forker(env):
    with started(sys.executable, "-m", __name__, env=env, stdin=subprocess.PIPE, stderr=None) as process:
        yield Forker(process)


def _prepare(cache, data_dir, url, die_in=None, die_at_move=None, cluster=False, **options):
    import tensorflow_datasets as tfds

    import robust_tpu
    from robust_tpu.base import meter
    from robust_tpu.prepare import api, process

    from .builders import build_here, unpacking

    os.environ["ROBUST_TPU_CACHE"] = cache
    process.run_build, api.wait_for_stat_cache = build_here, lambda since: None  # One process sees its own writes.
    add, moves = meter.Count.add, []

    def add_or_die(count, amount=1):
        if count.phase == die_in and amount:
            os.kill(os.getpid(), signal.SIGKILL)
        add(count, amount)

    def die_before_move(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir"):
            moves.append(event)
            if len(moves) == die_at_move:
                os.kill(os.getpid(), signal.SIGKILL)

    meter.Count.add = add_or_die
    sys.addaudithook(die_before_move)
    dataset = unpacking(url)
    if cluster:
        from .pipelines import Cluster, unpacked_paths

        dataset, options["beam_runner"] = unpacked_paths(url), Cluster()
    config = tfds.download.DownloadConfig(num_shards=2)
    robust_tpu.prepare_tfds(dataset, data_dir=data_dir, download_config=config, progress="none", **options)
    return "ready"


def _serve():
    import gcsfs  # noqa: F401
    import tensorflow  # noqa: F401
    import tensorflow_datasets as tfds

    from . import builders  # noqa: F401

    tfds.download.DownloadConfig()
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            print(os.getpid(), flush=True)
            try:
                result = _prepare(**json.loads(line))
            except Exception as error:
                result = f"{type(error).__name__}: {error}"
            print(json.dumps(result), flush=True)
            os._exit(0)
        if os.waitpid(pid, 0)[1]:
            print('"killed"', flush=True)


if __name__ == "__main__":
    _serve()

"""How soon a pod's culprit is named, and how many requests each host makes, as the pod grows.

Run it with `python -m benchmarks.pod`. Each simulated host is the supervisor's real pod code on threads of its own,
with no command. The bucket is the emulator, with 30 ms of latency. The targets: the culprit is known on every host
within 30 s of the first deadline, and the requests for each host do not grow with the pod.
"""

import collections
import concurrent.futures
import dataclasses
import multiprocessing
import os
import sys
import time

from robust_tpu.supervise.hosts import Host
from robust_tpu.supervise.pod import operations
from robust_tpu.supervise.pod.driver import PodPeers
from robust_tpu.supervise.settings import RunSettings
from robust_tpu.watch.options import Options
from tests.support.bucket import Bucket

SIZES, HOSTS_A_PROCESS = (8, 64, 256), 64
STEADY_SECONDS, TARGET_SECONDS, TARGET_GROWTH = 40, 30, 1.25


def simulate(model_dir, host, stalled, started):
    """The last host blocks on its input. Host 1 meets its deadline first, while it waits in a collective."""
    peers = PodPeers(RunSettings(["train"], Options(model_dir=model_dir), checkpoint_timeout=600, host=host))

    def train():
        peers.update_status(phase="step", step=24, rate=1.0)
        started.release()
        while not peers.view.has_ended and not (host.number == 1 and stalled.is_set()):
            time.sleep(0.1)
        code = "input" if host.number == host.total - 1 else "peer"
        peers.update_status(outcome="stalled", exit_code=75, stall_code=code, bystander=host.number != 1)

    def perform(action):
        if isinstance(action, operations.Decide):
            return dataclasses.replace(action.verdict, reason="once is enough")
        return train() if isinstance(action, operations.Run) else peers.wait()

    peers.arrive()
    verdict = peers.take_part(perform)
    named_at = time.time()
    peers.close()
    return verdict.cause(), named_at


def simulate_many(model_dir, numbers, size, stalled, started, results):
    with concurrent.futures.ThreadPoolExecutor(len(numbers)) as hosts:
        results.put(list(hosts.map(lambda n: simulate(model_dir, Host(n, size), stalled, started), numbers)))


def measure(size):
    context = multiprocessing.get_context("spawn")
    stalled, started, results = context.Event(), context.Semaphore(0), context.Queue()
    groups = [range(first, min(first + HOSTS_A_PROCESS, size)) for first in range(0, size, HOSTS_A_PROCESS)]
    with Bucket(latency=0.03) as bucket:
        os.environ.update(bucket.gcsfs_env())
        for numbers in groups:
            arguments = bucket.url("model"), numbers, size, stalled, started, results
            context.Process(target=simulate_many, args=arguments, daemon=True).start()
        assert all(started.acquire(timeout=120) for _ in range(size))
        time.sleep(10)
        began = len(bucket.requests)
        time.sleep(STEADY_SECONDS)
        steady, deadline_at = bucket.requests[began:], time.time()
        stalled.set()
        causes, times = zip(*(result for _ in groups for result in results.get(timeout=300)))
        to_name = sum(deadline_at < request.time <= max(times) for request in bucket.requests) / size
    assert set(causes) == {f"host {size - 1} is waiting for input at step 24"}, collections.Counter(causes)
    a_minute, seconds = len(steady) / size / STEADY_SECONDS * 60, max(times) - deadline_at
    print(f"{size} hosts: {a_minute:.0f} requests a host a minute; named in {seconds:.1f} s, with {to_name:.0f} a host")
    return a_minute, seconds


if __name__ == "__main__":
    rates, seconds = zip(*map(measure, SIZES))
    print(f"Requests a host at {SIZES[-1]} hosts are {rates[-1] / rates[0]:.2f} times those at {SIZES[0]}.")
    sys.exit(0 if max(seconds) < TARGET_SECONDS and max(rates) < TARGET_GROWTH * rates[0] else "Over a target")

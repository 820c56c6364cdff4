"""What a bare Watchdog says of a hang that involves other hosts, and what real JAX hosts show their supervisors."""

import contextlib
import sys
import textwrap

import pytest

from tests.support import loopback, processes

pytestmark = pytest.mark.stacks("current")
JOIN = """
import jax, numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
def join():
    jax.distributed.initialize(address, 2, host, coordinator_bind_address=address)
def spread():
    rows = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    return jax.make_array_from_process_local_data(rows, np.ones(2))
total = jax.jit(lambda x: x.sum())
"""
STALLS = """
import os, sys, time, robust_tpu
def stalls(function, *args):
    try:
        with robust_tpu.Watchdog(3, 3) as watchdog:
            watchdog.call(function, *args)
    except robust_tpu.StallError as error:
        print("code:", error.report.code, flush=True)
host = int(sys.argv[1])
"""


def codes(script, hosts):
    """Those of host 0's stalls."""
    script = f"{STALLS}address = '127.0.0.1:{loopback.free_port()}'\n{script}\nos._exit(0)"
    with contextlib.ExitStack() as stack:
        for host in range(1, hosts):
            stack.enter_context(processes.started(sys.executable, "-c", script, host, env=loopback.server_env()))
        result = processes.python("-c", script, 0, env=loopback.server_env())
    return [line[6:] for line in result.stdout.splitlines() if line.startswith("code: ")] or result.stderr


def test_a_host_that_does_not_join():
    assert codes(JOIN + "stalls(join)", hosts=1) == ["not-joined"]


@pytest.mark.parametrize("wait", ["multihost_utils.sync_global_devices, 'x'", "lambda: float(total(x))", "total, x"])
def test_a_host_that_does_not_come_to_a_barrier_or_a_collective(wait):
    script = f"""
        join()
        x = spread()
        float(total(x))
        multihost_utils.sync_global_devices("x")
        time.sleep(3600 * host)
        def again(function, *args):
            for _ in range(999):
                function(*args)
        stalls(again, {wait})
    """
    assert codes(JOIN + textwrap.dedent(script), hosts=2) == ["peer"]


def test_a_host_that_is_blocked_after_its_collective_does_not_blame_the_others():
    script = "join()\nx = spread()\nfloat(total(x))\ndef step():\n total(x)\n time.sleep(3600)\nstalls(step)"
    assert codes(JOIN + script + "\ntime.sleep(9 * host)", hosts=2) == ["unknown"]


def test_a_tensorflow_worker_that_does_not_answer():
    script = """
        import socket, tensorflow as tf
        silent = socket.create_server(("127.0.0.1", 0))
        cluster = tf.train.ClusterSpec({"worker": [f"127.0.0.1:{silent.getsockname()[1]}"]})
        stalls(lambda: (tf.config.experimental_connect_to_cluster(cluster), tf.config.list_logical_devices()))
    """
    assert codes(textwrap.dedent(script), hosts=1) == ["worker"]


def test_in_lockstep_the_slow_host_is_named_and_jaxs_own_notice_is_a_preemption(pod):
    script = """
        join()
        x = spread()
        for step in range(10**6 if attempt == 1 else 3):
            time.sleep(0.15 * host)
            float(total(x))
            robust_tpu.beat(step)
            if host == 1 and attempt == 1 and (here / "notice").exists():
                (here / "notice").unlink()
                os.kill(os.getpid(), signal.SIGTERM)
            if multihost_utils.reached_preemption_sync_point(step):
                break
    """
    pod.count, pod.env = 2, loopback.server_env()
    pod.script(f"address = '127.0.0.1:{loopback.free_port()}'\n{JOIN}{textwrap.dedent(script)}")
    pod.start()
    processes.wait_until(lambda: "host 1 is slow: the others wait" in pod.output(0), 120)
    (pod.folder / "notice").touch()
    assert pod.wait() == [0, 0], pod.outputs()
    assert pod.logged(0, "outcome") == ["preempted", "finished"]

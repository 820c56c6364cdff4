"""JAX under `guard_all`, and its settings on the call thread."""

import os
import textwrap

import pytest

from . import scripts

pytestmark = pytest.mark.stacks("current", "estimator")
JAX = "import jax, jax.numpy as jnp\n"


def run(folder, code, *options, **env):
    return scripts.run(folder, JAX + textwrap.dedent(code), *options, **env)


def test_every_kind_of_call_is_heard_and_debug_nans_still_works(tmp_path):
    code = """
        def train(function, x=jnp.ones(2)):
            for step in range(40):
                function(x)
                time.sleep(0.06)
            time.sleep(0.8)
            for step in range(5):
                function(x)
                if step == 4:
                    print("hangs")
                    hang()
        def ordered(x):
            jax.experimental.io_callback(lambda: None, None, ordered=True)
        jnp.nanvar(jnp.ones(2))
        with jax.debug_nans(False):
            pass
        for function in (jax.jit(jnp.sin), jax.jit(jnp.sin).lower(jnp.ones(2)).compile(), jax.jit(ordered), jnp.cos):
            outcome(train, function)
        divide = jax.jit(lambda x: x / x)
        with jax.debug_nans(True):
            divide(jnp.ones(2)), divide(jnp.ones(2))
            divide(jnp.zeros(2))
    """
    result = run(tmp_path, code)
    assert (result.outcomes, result.stdout.count("hangs")) == (["unknown in step"] * 4, 4), result.stderr
    assert "FloatingPointError" in result.stderr


@pytest.mark.stacks("current")
def test_compiling_again_and_waiting_for_queued_steps_are_no_stall(tmp_path):
    code = """
        def train(while_tracing):
            function = jax.jit(lambda x: (while_tracing() if x.size == 2 else None, x + 1)[1])
            for step in range(9):
                function(np.ones(1 + step // 6))
        outcome(train, lambda: time.sleep(2.5))
        @jax.jit
        def step(x, rounds):
            x = jax.lax.fori_loop(0, rounds, lambda _, x: jnp.sin(x @ x), x)
            return x, x.sum()
        x = step(jnp.ones((200, 200)), 1)[0].block_until_ready()
        began = time.time()
        step(x, 100)[0].block_until_ready()
        rounds = int(100 * 0.15 / (time.time() - began))
        for number in range(25):
            x, total = step(x, rounds)
            if number == 24:
                outcome(float, total)
        deadlines(1.5, 4)
        outcome(train, hang)
    """
    assert run(tmp_path, code).outcomes == ["returned", "returned", "compile in compilation"]


@pytest.mark.stacks("current")
def test_a_loop_over_a_trees_leaves_is_no_step_loop(tmp_path):
    code = """
        import tensorflow as tf, tree
        double = jax.jit(lambda x: 2 * x)
        def upload(leaf):
            double(leaf)
            time.sleep(1.5 * (leaf == 5))
        def save(map_leaves):
            map_leaves(upload, list(range(6)))
        def train(map_leaves):
            for step in range(5):
                double(step)
                if step == 4:
                    save(map_leaves)
        deadlines(0.7, 100)
        for map_leaves in (jax.tree.map, tree.map_structure, tf.nest.map_structure):
            outcome(map_leaves, upload, list(range(6)))
            outcome(train, map_leaves)
    """
    assert run(tmp_path, code).outcomes == ["returned"] * 6


@pytest.mark.stacks("current")
def test_the_device_is_checked_before_the_first_step_and_after_the_hosts_have_joined(tmp_path):
    code = """
        from tests.support.loopback import free_port
        jax.distributed.initialize(f"127.0.0.1:{free_port()}", 1, 0)
        print("joined")
        jax.jit(lambda: jax.debug.print("stepped"))()
    """
    result = run(tmp_path, code, "require_device='TPU'")
    assert (result.returncode, result.stdout.split()[-1:]) == (78, ["joined"]), result.stderr
    assert "JAX has no TPU, so the job would run on the CPU" in result.stderr


BLOCKED_BACKEND = """
import jax.extend
jax.extend.backend.register_backend_factory("tpu", lambda: time.sleep(3600), priority=300, fail_quietly=True)
"""


def test_a_backend_that_does_not_start_is_named_and_the_work_after_one_that_does_has_no_deadline(tmp_path):
    code = """
        deadlines(1, 1)
        outcome(jax.devices)
        jax.extend.backend.register_backend_factory("tpu", lambda: None, priority=300, fail_quietly=True)
        deadlines(100, 100)
        jax.devices()
        deadlines(1, 1)
        outcome(time.sleep, 2)
    """
    result = run(tmp_path, BLOCKED_BACKEND + textwrap.dedent(code), JAX_PLATFORMS="")
    assert result.outcomes == ["backend in startup", "returned"], result.stderr


@pytest.mark.stacks("current")
def test_the_supervisor_names_a_backend_that_does_not_start(job):
    script = job.python(BLOCKED_BACKEND + "robust_tpu.guard_all(step_timeout=1, startup_timeout=1)\njax.devices()")
    result = job.run(script, "--max-restarts", 0, env={**os.environ, "JAX_PLATFORMS": ""})
    assert (result.returncode, job.logged("cause")) == (75, ["the devices are not starting, in phase 'startup'"])


@pytest.mark.stacks("current")
def test_a_save_that_blocks_after_the_last_line_is_no_success(tmp_path):
    code = """
        import orbax.checkpoint as ocp
        options = ocp.CheckpointManagerOptions(async_options=ocp.AsyncOptions(post_finalization_callback=hang))
        manager = ocp.CheckpointManager(os.path.abspath("model"), options=options)
        manager.save(1, args=ocp.args.StandardSave({"x": np.ones(2)}))
        deadlines(1, 2)
    """
    result = run(tmp_path, code)
    assert (result.returncode, "likely cause: checkpoint not finishing" in result.stderr) == (75, True), result.stderr


def test_a_call_has_its_callers_settings_and_leaves_none_behind(tmp_path):
    code = """
        from jax.sharding import Mesh, PartitionSpec
        def settings():
            return jax.config.jax_default_matmul_precision, str(jnp.ones(1).devices())
        def sharding():
            return jax.jit(lambda x: jax.lax.with_sharding_constraint(x, PartitionSpec("data")))(np.ones(2)).sharding
        mesh, usual = Mesh(jax.devices(), ("data",)), settings()
        with robust_tpu.Watchdog() as watchdog:
            with jax.default_matmul_precision("highest"), jax.default_device(jax.devices()[1]):
                assert watchdog.call(settings) == settings() != usual
            with jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh:
                assert watchdog.call(sharding) == sharding()
            assert watchdog.call(settings) == usual
    """
    result = run(tmp_path, code, None, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert result.returncode == 0, result.stderr

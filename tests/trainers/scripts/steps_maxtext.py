"""Checks MaxText's step with abstract state, on a mesh of eight CPU devices. Further arguments are its settings."""

import os
import sys
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import jax
import maxtext
from maxtext.trainers.pre_train import train_compile as aot

import robust_tpu

SETTINGS = """
    run_name=run base_output_directory=out hardware=cpu skip_jax_distributed_system=True enable_checkpointing=False
    enable_goodput_recording=False monitor_goodput=False log_config=False dataset_type=synthetic
    per_device_batch_size=1 max_target_length=2048
"""
base = Path(maxtext.__file__).parent / "configs" / "base.yml"
config = aot.pyconfig.initialize(["", str(base), *SETTINGS.split(), *sys.argv[2:]])
mesh = jax.sharding.Mesh(aot.maxtext_utils.create_device_mesh(config, jax.devices()), config.mesh_axes)
arguments, _, state_shardings, _, model = aot.get_shaped_inputs(mesh, config)
weight_shardings, state_shardings = aot.sharding.maybe_update_params_sharding_with_opt(config, state_shardings)
batch_sharding = aot.sharding.get_input_data_sharding(config, mesh)
step, inputs, outputs, static, donated = aot.maxtext_utils.get_functional_train_with_signature(
    aot.train.train_step, batch_sharding, state_shardings, model, config, weight_shardings
)
step = jax.jit(step, in_shardings=inputs, out_shardings=outputs, static_argnums=static, donate_argnums=donated)
with jax.set_mesh(mesh), aot.axis_rules(config.logical_axis_rules):
    print(f"checked {config.model_name}:", robust_tpu.check_step(step, arguments, tpu_type=sys.argv[1]))

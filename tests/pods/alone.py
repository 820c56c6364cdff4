"""JAX training in which only host 1 saves, or enters a barrier: `python alone.py WHAT FOLDER PORT HOST COUNT`."""

import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

what, folder, port, host, count = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, int(count), int(host), coordinator_bind_address=address)
by_rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
weights = jax.make_array_from_process_local_data(by_rows, np.zeros(4, "float32"))
train_step = jax.jit(lambda weights: (weights + 1, weights.sum()))
manager = ocp.CheckpointManager(folder)
for _ in range(20):
    weights, loss = train_step(weights)
    float(loss)
if host == "1" and what == "save":
    manager.save(20, args=ocp.args.StandardSave({"weights": weights}))
    manager.wait_until_finished()
elif host == "1":
    multihost_utils.sync_global_devices("the end")

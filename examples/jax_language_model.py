"""A small JAX language model on JSON Lines, which resumes exactly from its Orbax checkpoint.

Run it on the current stack: python examples/jax_language_model.py 'train/*.jsonl' sp.model model
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import robust_tpu

GLOBAL_ROWS = 16
LENGTH = 32
WIDTH = 16


def loss_of(weights, batch):
    hidden = weights["tokens"][batch["token_ids"]] + weights["positions"][batch["positions"]]
    log_odds = jax.nn.log_softmax(hidden @ weights["tokens"].T)
    return -jnp.take_along_axis(log_odds, batch["next_token_id"][..., None], axis=-1).mean()


@jax.jit
def train_step(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return jax.tree.map(lambda weight, gradient: weight - gradient, weights, gradients), loss


def main(pattern, tokenizer_file, model_dir):
    tokenizer = robust_tpu.Tokenizer(tokenizer_file)
    data = robust_tpu.ShardedLMDataset(
        pattern,
        tokenizer,
        shuffle_on_load=True,
        epochs=2,
        segments=True,
        host_index=jax.process_index(),
        host_count=jax.process_count(),
    )
    rows = GLOBAL_ROWS // jax.process_count()  # This host's share of each batch.

    mesh = Mesh(jax.devices(), ["data"])
    by_row = NamedSharding(mesh, PartitionSpec("data"))
    replicated = NamedSharding(mesh, PartitionSpec())
    tokens = 0.1 * jax.random.normal(jax.random.key(0), (tokenizer.size, WIDTH))
    weights = jax.device_put({"tokens": tokens, "positions": jnp.zeros((LENGTH, WIDTH))}, replicated)

    fingerprint = data.fingerprint(rows, LENGTH)
    last_step = data.num_batches(rows, LENGTH)
    with ocp.CheckpointManager(Path(model_dir).resolve()) as manager:
        start = manager.latest_step() or 0
        if start:
            wanted = ocp.args.Composite(weights=ocp.args.StandardRestore(weights), data=ocp.args.JsonRestore())
            saved = manager.restore(start, args=wanted)
            weights = saved["weights"]
            fingerprint = saved["data"]["fingerprint"]  # iter_batches refuses data that differs from this.

        batches = data.iter_batches(rows, LENGTH, start_step=start, fingerprint=fingerprint)
        for step, batch in enumerate(batches, start + 1):
            weights, loss = train_step(weights, jax.make_array_from_process_local_data(by_row, batch))
            if step % 50 == 0 or step == last_step:
                print(f"step {step}: loss {loss:.6f}")
                about_data = ocp.args.JsonSave({"fingerprint": fingerprint})
                manager.save(step, args=ocp.args.Composite(weights=ocp.args.StandardSave(weights), data=about_data))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Finding the step to resume at, and checking that a resumed job has the data that it began with."""

from __future__ import annotations

from typing import Any

from ..base import arguments, storage
from ..base.extras import tensorflow
from ..model_dir.checkpoints import latest_checkpoint
from . import fingerprint
from .batches import Batches, Share

FINGERPRINT_FILE = "robust_tpu_corpus.json"


def guard(batches: Batches, share: Share, folder: str | None, step: int, first_step: int, may_write: bool) -> None:
    """Keep the data's fingerprint in `folder`, and check it whenever training resumes there at `step`."""
    if step < first_step:
        where = f" in {folder}" if folder else ""
        arguments.refuse("first_step", first_step, f"the newest checkpoint{where} is at step {step}", f"Pass {step}.")
    move_on = f"To continue this checkpoint from the start of this data, pass first_step={step}."
    path = folder and storage.join(folder, FINGERPRINT_FILE)
    current = fingerprint.make(batches.fingerprint(share), first_step=first_step)
    saved = storage.read_if_there(path) if path and step > first_step else None
    if saved is not None:
        fix = f"Go back to the saved data and settings, or use a new model folder. {move_on}"
        text = saved.decode(errors="replace")
        fingerprint.require_same(text, current, source=str(path), fix=fix, step=step - first_step)
    if step - first_step > batches.count(share):
        rule = f"the data ends at step {first_step + batches.count(share)}, before the checkpoint's {step}"
        arguments.refuse(*batches.length_argument, rule, f"Raise it. {move_on}")
    if path and may_write and saved != current.encode():  # What decides only later steps may have changed.
        storage.write_bytes(path, current.encode())


def estimator_start(batches: Batches, share: Share, mode: str | None, config: Any, first_step: int) -> Any:
    """A tensor with the batch that an input_fn begins at.

    It is read when the iterator is initialized, which is after each restore, so a recovered session resumes too.
    """
    tf = tensorflow()
    batches.per_epoch(share)  # Refuses too little data here, where TensorFlow does not wrap the error.
    is_training = mode == "train" if mode else batches.is_shuffled
    if not is_training:
        return tf.constant(0, tf.int64)
    if config is not None:
        guard(batches, share, config.model_dir, _saved_step(config), first_step, getattr(config, "is_chief", True))
    step = tf.compat.v1.train.get_global_step()
    if step is None and (config is None or remote_master(config, mode)):
        step = _saved_step(config)
    elif step is None:  # Under a distribution strategy, the input is built before the global step.
        read_later = tf.compat.v1.py_func(lambda: tf.int64.as_numpy_dtype(_saved_step(config)), [], tf.int64)
        step = tf.reshape(read_later, [])
    return tf.maximum(tf.cast(tf.identity(step), tf.int64) - first_step, 0)


def _saved_step(config: Any) -> int:
    """The step of the newest checkpoint in an Estimator's model folder, or 0."""
    if config is None:
        return 0
    checkpoint = latest_checkpoint(config.model_dir)
    if checkpoint is None:
        return 0
    return checkpoint.step or 0


def remote_master(config: Any, mode: str | None) -> str | None:
    """An Estimator's master, if a session there runs its ops out of reach of this process's Python."""
    setting = "evaluation_master" if mode == "eval" else "master"
    master = getattr(config, setting, "")
    if not master or "://" not in master:
        return None
    import psutil

    me = psutil.Process()
    sockets = me.net_connections() if hasattr(me, "net_connections") else me.connections()
    own_ports = {str(socket.laddr.port) for socket in sockets if socket.status == psutil.CONN_LISTEN}
    return None if master.rpartition(":")[2] in own_ports else master

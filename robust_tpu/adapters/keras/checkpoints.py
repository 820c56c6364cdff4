"""Extra saves through a fit's own ModelCheckpoint or BackupAndRestore. Every private name of theirs is here."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any, Callable, Iterator

from ...base import storage
from ...base.patches import Patches
from ...data import keras_fit
from ...watch import extra_saves

_NO_CALLBACK = "the fit has no BackupAndRestore, and no ModelCheckpoint without save_best_only"
_ONLY_EPOCHS = (
    "Keras would not resume exactly from the middle of an epoch, so it saves only at the end of one. For saves at any "
    "step, use shorter epochs, or a dataset's fit_arguments() with Keras 3"
)


class Checkpoints:
    """Those of one fit."""

    def __init__(self, keras: Any, callbacks: Any) -> None:
        backups = [one for one in callbacks.callbacks if isinstance(one, keras.callbacks.BackupAndRestore)]
        others = [one for one in callbacks.callbacks if isinstance(one, keras.callbacks.ModelCheckpoint)]
        # A fit resumes from its backup, whatever else it saves.
        self._callbacks = backups or [one for one in others if not one.save_best_only]
        self._are_backups = bool(backups)
        self._per_epoch = (callbacks.params or {}).get("steps")
        self._is_exact = callbacks.model in keras_fit.resumable_models
        self._saves_within_epochs = all(map(self._resumes_within_epoch, self._callbacks))
        self.epoch = self._batch = 0
        if not self._callbacks:
            extra_saves.note_limit(_NO_CALLBACK)
        elif not self._saves_within_epochs:
            extra_saves.note_limit(_ONLY_EPOCHS)

    def after_batch(self, step: int, batch: int, logs: Any) -> None:
        self._batch = batch
        if self._saves_within_epochs and batch + 1 < (self._per_epoch or float("inf")):
            self._offer(step, logs, is_epoch_end=False)

    def after_epoch(self, step: int, logs: Any) -> None:
        self._offer(step, logs, is_epoch_end=True)

    def _resumes_within_epoch(self, callback: Any) -> bool:
        has_period = callback.save_freq not in ("epoch", False)
        if self._are_backups:  # tf-keras notes the batch only if it has a period.
            return self._is_exact and (has_period or not _is_tf_keras_backup(callback))
        does_so_itself = has_period and (not self._per_epoch or callback.save_freq % self._per_epoch != 0)
        return self._is_exact or does_so_itself

    def _offer(self, step: int, logs: Any, is_epoch_end: bool) -> None:
        if not self._callbacks:
            return
        unsaved = [one for one in self._callbacks if not _has_just_saved(one, is_epoch_end)]
        if extra_saves.offer(step, extra_saves.TRAINER, saves_anyway=not unsaved):
            for callback in unsaved:
                with _replacing_whole_files(callback.model):
                    self._save(callback, logs or {}, is_epoch_end)

    def _save(self, callback: Any, logs: dict[str, Any], is_epoch_end: bool) -> None:
        if _is_tf_keras_backup(callback):
            callback._backup(self.epoch, self._batch)
        elif self._are_backups:
            callback._current_epoch = self.epoch + is_epoch_end  # After a resume, Keras leaves it at 0 for an epoch.
            callback._save_model()
        elif _can_name(callback, logs):
            callback._save_model(self.epoch, self._batch, logs)
        else:
            extra_saves.note_limit(f"the name {callback.filepath} needs values that only the end of an epoch has")


def _is_tf_keras_backup(callback: Any) -> bool:
    return hasattr(callback, "_backup")


def _has_just_saved(callback: Any, is_epoch_end: bool) -> bool:
    if callback.save_freq in ("epoch", False):
        return is_epoch_end and bool(callback.save_freq)
    counter = "_batches_count" if _is_tf_keras_backup(callback) else "_batches_seen_since_last_saving"
    return getattr(callback, counter) == 0


def _can_name(callback: Any, logs: dict[str, Any]) -> bool:
    try:
        callback._get_file_path(0, 0, logs)
    except KeyError:
        return False
    return True


@contextlib.contextmanager
def _replacing_whole_files(model: Any) -> Iterator[None]:
    """Keras rewrites a checkpoint in place, so being killed in an extra save could destroy the only one."""
    with Patches() as patches:
        for method in ("save", "save_weights"):
            patches.wrap(model, method, _save_and_rename)
        yield


def _save_and_rename(save: Callable[..., None], filepath: Any, **options: Any) -> None:
    target = Path(filepath)
    if storage.is_remote(filepath) or target.suffix not in (".keras", ".h5"):
        save(filepath, **options)
        return
    staging = target.parent / f".{target.name}{storage.STAGING}"
    staged = staging / f"{os.getpid()}.{target.name}"
    staging.mkdir(exist_ok=True)
    save(str(staged), **options)
    with contextlib.suppress(FileNotFoundError):  # Another host that shares the disk has been faster.
        staged.replace(target)
    shutil.rmtree(staging, ignore_errors=True)

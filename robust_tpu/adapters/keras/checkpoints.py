"""Extra saves through a fit's own ModelCheckpoint or BackupAndRestore."""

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
from . import keras_internals

_NO_CALLBACK = "the fit has no BackupAndRestore, and no ModelCheckpoint without save_best_only"
_ONLY_EPOCHS = (
    "Keras would not resume exactly from the middle of an epoch, so it saves only at the end of one. For saves at any "
    "step, use shorter epochs, or a dataset's fit_arguments() with Keras 3"
)


class ExtraSaves:
    """Offers the steps of one fit to the supervisor, and makes the saves that it asks for."""

    def __init__(self, keras: Any, callback_list: Any) -> None:
        self.epoch = 0
        self._batch = 0
        self._batches_per_epoch: int | None = (callback_list.params or {}).get("steps")
        self._input_resumes_exactly = callback_list.model in keras_fit.resumable_models

        # A fit resumes from its backup, whatever else it saves.
        self._savers = _callbacks_of_type(callback_list, keras.callbacks.BackupAndRestore)
        self._savers_are_backups = bool(self._savers)
        if not self._savers_are_backups:
            checkpoints = _callbacks_of_type(callback_list, keras.callbacks.ModelCheckpoint)
            self._savers = [checkpoint for checkpoint in checkpoints if not checkpoint.save_best_only]

        self._may_save_mid_epoch = all(self._allows_saves_mid_epoch(saver) for saver in self._savers)
        if not self._savers:
            extra_saves.note_limit(_NO_CALLBACK)
        elif not self._may_save_mid_epoch:
            extra_saves.note_limit(_ONLY_EPOCHS)

    def after_batch(self, step: int, batch: int, logs: Any) -> None:
        self._batch = batch
        if self._may_save_mid_epoch and not self._is_last_of_epoch(batch):
            self._offer_step(step, logs, is_epoch_end=False)

    def after_epoch(self, step: int, logs: Any) -> None:
        self._offer_step(step, logs, is_epoch_end=True)

    def _is_last_of_epoch(self, batch: int) -> bool:
        if not self._batches_per_epoch:
            return False
        return batch + 1 >= self._batches_per_epoch

    def _allows_saves_mid_epoch(self, saver: Any) -> bool:
        if self._savers_are_backups:
            # A backup of tf-keras records the batch only if it has a period in batches.
            records_batch = _has_period_in_batches(saver) or not keras_internals.is_tf_keras_backup(saver)
            return self._input_resumes_exactly and records_batch
        return self._input_resumes_exactly or self._already_saves_mid_epoch(saver)

    def _already_saves_mid_epoch(self, saver: Any) -> bool:
        if not _has_period_in_batches(saver):
            return False
        return not self._batches_per_epoch or saver.save_freq % self._batches_per_epoch != 0

    def _offer_step(self, step: int, logs: Any, is_epoch_end: bool) -> None:
        """Offer the step for an extra save, and make the save if it is due."""
        if not self._savers:
            return
        idle_savers = [saver for saver in self._savers if not _has_just_saved(saver, is_epoch_end)]
        is_due = extra_saves.offer(step, extra_saves.TRAINER, saves_anyway=not idle_savers)
        if not is_due:
            return
        for saver in idle_savers:
            with _atomic_saves(saver.model):
                self._save(saver, logs or {}, is_epoch_end)

    def _save(self, saver: Any, logs: dict[str, Any], is_epoch_end: bool) -> None:
        if self._savers_are_backups:
            keras_internals.save_backup(saver, self.epoch, self._batch, is_epoch_end)
        elif keras_internals.can_fill_in_filepath(saver, logs):
            keras_internals.save_checkpoint(saver, self.epoch, self._batch, logs)
        else:
            extra_saves.note_limit(f"the name {saver.filepath} needs values that only the end of an epoch has")


def _callbacks_of_type(callback_list: Any, cls: type) -> list[Any]:
    return [callback for callback in callback_list.callbacks if isinstance(callback, cls)]


def _has_period_in_batches(saver: Any) -> bool:
    return saver.save_freq not in ("epoch", False)


def _has_just_saved(saver: Any, is_epoch_end: bool) -> bool:
    if _has_period_in_batches(saver):
        return keras_internals.batches_since_save(saver) == 0
    return is_epoch_end and saver.save_freq == "epoch"


@contextlib.contextmanager
def _atomic_saves(model: Any) -> Iterator[None]:
    """Keras rewrites a checkpoint in place, so being killed in an extra save could destroy the only checkpoint."""
    with Patches() as patches:
        patches.wrap(model, "save", _save_and_rename)
        patches.wrap(model, "save_weights", _save_and_rename)
        yield


def _save_and_rename(save: Callable[..., None], filepath: Any, **options: Any) -> None:
    target = Path(filepath)
    if storage.is_remote(filepath) or target.suffix not in (".keras", ".h5"):
        save(filepath, **options)
        return
    staging_folder = target.parent / f".{target.name}{storage.STAGING}"
    staged_file = staging_folder / f"{os.getpid()}.{target.name}"
    staging_folder.mkdir(exist_ok=True)
    save(str(staged_file), **options)
    with contextlib.suppress(FileNotFoundError):  # Another host that shares the disk has been faster.
        staged_file.replace(target)
    shutil.rmtree(staging_folder, ignore_errors=True)

"""A training job makes visible progress, or stops with an error that names the cause.

Names load on first use, so importing this package imports neither TensorFlow nor TFDS.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_NAMES = {
    "child.auto": "guard_all",
    "adapters.estimator.guard": "guard",
    "adapters.estimator.hooks": "RequireDeviceHook StallHook",
    "adapters.keras.callback": "StallCallback",
    "watch.loop": "Watchdog beat should_save",
    "base.progress": "ProgressEvent",
    "data.text.bilm.counts": "write_vocabulary",
    "data.text.dataset": "ShardedLMDataset",
    "data.text.bilm.vocabulary": "UnicodeCharsVocabulary Vocabulary",
    "data.text.subwords.tokenizer": "Tokenizer",
    "errors": "ConfigError CorpusError PrepareError Problem RobustTPUError StallError",
    "data.mixture.dataset": "Mixture",
    "prepare.api": "prepare_tfds",
    "data.records.dataset": "ShardedRecordDataset",
    "report": "StallReport",
    "validate.config": "validate_tpu_config",
    "validate.devices": "validate_device_spec",
    "validate.inputs.check": "check_dataset check_input_fn",
    "validate.mesh": "validate_mesh",
    "validate.steps.check": "check_step",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __dir__() -> list[str]:
    """The names that can be loaded here. `help` loads each one, and must work without TensorFlow too."""
    needs = {"StallCallback": "keras", **dict.fromkeys(["RequireDeviceHook", "StallHook", "guard"], "tensorflow")}
    return [name for name in __all__ if name not in needs or importlib.util.find_spec(needs[name])]


if TYPE_CHECKING:
    from .adapters.estimator.guard import guard as guard
    from .adapters.estimator.hooks import RequireDeviceHook as RequireDeviceHook, StallHook as StallHook
    from .adapters.keras.callback import StallCallback as StallCallback
    from .base.progress import ProgressEvent as ProgressEvent
    from .child.auto import guard_all as guard_all
    from .data.mixture.dataset import Mixture as Mixture
    from .data.records.dataset import ShardedRecordDataset as ShardedRecordDataset
    from .data.text.bilm.counts import write_vocabulary as write_vocabulary
    from .data.text.bilm.vocabulary import UnicodeCharsVocabulary as UnicodeCharsVocabulary, Vocabulary as Vocabulary
    from .data.text.dataset import ShardedLMDataset as ShardedLMDataset
    from .data.text.subwords.tokenizer import Tokenizer as Tokenizer
    from .errors import (
        ConfigError as ConfigError,
        CorpusError as CorpusError,
        PrepareError as PrepareError,
        Problem as Problem,
        RobustTPUError as RobustTPUError,
        StallError as StallError,
    )
    from .prepare.api import prepare_tfds as prepare_tfds
    from .report import StallReport as StallReport
    from .validate.config import validate_tpu_config as validate_tpu_config
    from .validate.devices import validate_device_spec as validate_device_spec
    from .validate.inputs.check import check_dataset as check_dataset, check_input_fn as check_input_fn
    from .validate.mesh import validate_mesh as validate_mesh
    from .validate.steps.check import check_step as check_step
    from .watch.loop import Watchdog as Watchdog, beat as beat, should_save as should_save
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        globals()[name] = value  # Otherwise `robust_tpu.beat` would go through the import system at every step.
        return value

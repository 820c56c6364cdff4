"""A training job makes visible progress, or stops with an error that names the cause.

Names load on first use, so importing this package imports neither TensorFlow nor TFDS.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "ConfigError": "errors",
    "CorpusError": "errors",
    "PrepareError": "errors",
    "RobustTPUError": "errors",
    "StallError": "errors",
    "ProgressEvent": "base.progress",
    "Problem": "errors",
    "StallReport": "report",
    "ShardedLMDataset": "corpus.dataset",
    "UnicodeCharsVocabulary": "corpus.vocabulary",
    "Vocabulary": "corpus.vocabulary",
    "write_vocabulary": "corpus.counts",
    "prepare_tfds": "prepare.api",
    "check_input_fn": "validate.inputs.check",
    "validate_device_spec": "validate.devices",
    "validate_mesh": "validate.mesh",
    "validate_tpu_config": "validate.config",
    "RequireDeviceHook": "adapters.estimator.hooks",
    "StallCallback": "adapters.keras_callback",
    "StallHook": "adapters.estimator.hooks",
    "Watchdog": "adapters.loop",
    "guard": "adapters.estimator.guard",
    "guard_all": "adapters.auto",
}
__all__ = sorted(_HOMES)


def __dir__() -> list[str]:
    """The names that can be loaded here. `help` loads each one, and must work without TensorFlow too."""
    needs = {"StallCallback": "keras", **dict.fromkeys(["RequireDeviceHook", "StallHook", "guard"], "tensorflow")}
    return [name for name in __all__ if name not in needs or importlib.util.find_spec(needs[name])]


if TYPE_CHECKING:
    from .adapters.auto import guard_all as guard_all
    from .adapters.estimator.guard import guard as guard
    from .adapters.estimator.hooks import RequireDeviceHook as RequireDeviceHook
    from .adapters.estimator.hooks import StallHook as StallHook
    from .adapters.keras_callback import StallCallback as StallCallback
    from .adapters.loop import Watchdog as Watchdog
    from .base.progress import ProgressEvent as ProgressEvent
    from .corpus.counts import write_vocabulary as write_vocabulary
    from .corpus.dataset import ShardedLMDataset as ShardedLMDataset
    from .corpus.vocabulary import UnicodeCharsVocabulary as UnicodeCharsVocabulary
    from .corpus.vocabulary import Vocabulary as Vocabulary
    from .errors import ConfigError as ConfigError
    from .errors import CorpusError as CorpusError
    from .errors import PrepareError as PrepareError
    from .errors import Problem as Problem
    from .errors import RobustTPUError as RobustTPUError
    from .errors import StallError as StallError
    from .prepare.api import prepare_tfds as prepare_tfds
    from .report import StallReport as StallReport
    from .validate.config import validate_tpu_config as validate_tpu_config
    from .validate.devices import validate_device_spec as validate_device_spec
    from .validate.inputs.check import check_input_fn as check_input_fn
    from .validate.mesh import validate_mesh as validate_mesh
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

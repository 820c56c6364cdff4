"""Import hooks that fit T5 and Mesh TensorFlow into a guarded process.

This is imported before a supervised script's first line, so all that is heavy waits for T5's own import.
"""

from __future__ import annotations

from types import ModuleType
from typing import Iterable

from ..imports import after_import
from . import repairs


class Expectations:
    """What the user has said of the job, on the command line and in the script."""

    def __init__(self) -> None:
        self.tpu_type: str | None = None
        self.ignore: list[str] = []


_expected: Expectations | None = None


def install(*, tpu_type: str | None = None, ignore: Iterable[str] = ()) -> None:
    """Repair T5's imports, check its meshes and watch its preparing of datasets. A later call adds its settings."""
    global _expected
    if _expected is None:
        _expected = Expectations()
        _add_hooks(_expected)
    _expected.tpu_type = tpu_type or _expected.tpu_type
    _expected.ignore += ignore


def _add_hooks(expected: Expectations) -> None:
    def check_runs(utils: ModuleType) -> None:
        from . import checks

        checks.add_to_utils(utils, expected)

    def check_models(mtf_model: ModuleType) -> None:
        from . import checks

        checks.add_to_model(mtf_model.MtfModel, expected)

    def prepare_visibly(seqio_utils: ModuleType) -> None:
        from . import datasets

        datasets.prepare_visibly(seqio_utils.LazyTfdsLoader)

    repairs.install()
    after_import("mesh_tensorflow.transformer.utils", check_runs)
    after_import("t5.models.mtf_model", check_models)
    after_import("seqio.utils", prepare_visibly)

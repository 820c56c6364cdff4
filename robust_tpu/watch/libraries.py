"""Asking the libraries that the program has imported what they know of a stall."""

from __future__ import annotations

import contextlib
import importlib
import sys

from .diagnosis import Evidence
from .monitor import Adapter

_ADAPTERS = {"jax": "jax", "tensorflow": "tf2.eager"}


class Libraries(Adapter):
    def add_evidence(self, evidence: Evidence) -> None:
        for library, adapter in _ADAPTERS.items():
            if library in sys.modules:
                with contextlib.suppress(Exception):  # In another version, the report only says less.
                    importlib.import_module(f"robust_tpu.adapters.{adapter}").add_evidence(evidence)

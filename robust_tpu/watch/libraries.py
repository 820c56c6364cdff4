"""Asking the libraries that the program has imported what they know of a stall."""

from __future__ import annotations

import contextlib
import importlib
import sys

from .diagnosis import Evidence
from .monitor import Adapter

# By a library's import name, its module in `adapters`. That is imported only at a stall, and only if the library was.
_ADAPTER_MODULES = {"jax": "jax", "tensorflow": "tf2.eager"}


class Libraries(Adapter):
    """Adds the evidence of each imported library's adapter to a stall's report."""

    def add_evidence(self, evidence: Evidence) -> None:
        for library, module_name in _ADAPTER_MODULES.items():
            if library not in sys.modules:
                continue
            with contextlib.suppress(Exception):  # With another version of the library, the report only says less.
                adapter = importlib.import_module(f"robust_tpu.adapters.{module_name}")
                adapter.add_evidence(evidence)

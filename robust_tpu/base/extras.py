"""Importing the optional packages, and the user's modules."""

from __future__ import annotations

import importlib
from typing import Any

from ..errors import MissingExtraError
from . import arguments


def require(module: str, *, extra: str, feature: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{feature} needs {error.name or module}, which is not installed. "
            f'Install the "{extra}" extra: in a checkout of robust_tpu, pip install ".[{extra}]"'
        ) from error


def tensorflow() -> Any:
    return require("tensorflow", extra="tensorflow", feature="This feature")


def is_tensorflow_2() -> bool:
    return not tensorflow().__version__.startswith("1.")


def import_user_module(module: str) -> None:
    """Import what --module-import names."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        arguments.refuse("--module-import", module, f"cannot be imported: {error}", "Name a module, not a file.")

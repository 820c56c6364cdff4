"""Import hooks that fit T5 and Mesh TensorFlow into a guarded process."""

from __future__ import annotations

from typing import Iterable

from . import repairs


def install(*, tpu_type: str | None = None, ignore: Iterable[str] = ()) -> None:
    """Nothing is imported here: each change is made when the program imports what it concerns."""
    repairs.install()

"""The former place of `rollback.Suspicion`."""

from .rollback import Suspicion

__all__ = ["Suspicion"]

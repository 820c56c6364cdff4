"""The former place of two names of `extra_saves`."""

from .extra_saves import History, between_saves

__all__ = ["History", "between_saves"]

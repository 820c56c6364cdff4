"""The pattern of our own files, under the name by which `watch.skipping` imports it."""

from .layouts import OWN_FILES as OURS

__all__ = ["OURS"]

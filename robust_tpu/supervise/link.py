"""The name under which the `sitecustomize` of every release imports the child's end of the channel."""

from ..child.link import connect

__all__ = ["connect"]

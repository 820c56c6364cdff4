"""These names are defined in `escalation`."""

from .escalation import MAX_STALLS, Streak

__all__ = ["MAX_STALLS", "Streak"]

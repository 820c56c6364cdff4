"""Waiting for a Cloud TPU, and creating it again after a preemption."""

from .tpu import CloudTpu

__all__ = ["CloudTpu"]

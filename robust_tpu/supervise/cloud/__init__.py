"""Waiting for a Cloud TPU, and creating it again after a preemption."""

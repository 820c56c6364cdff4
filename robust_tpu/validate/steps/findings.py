"""What is learned about a step, and the report of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterator, List

from ...errors import Problem
from ...units import format_amount
from ..hardware import System
from ..problems import error, warning

_NEVER_CHECKED = (
    "activations, gradients, padding and the program itself, which often need far more memory; "
    "and whatever only the TPU's own compiler refuses"
)


class CannotJudge(Exception):
    """The step may well be valid, but this check cannot go on."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.reason = reason
        self.fix = fix


@dataclass
class Findings:
    """What a check has learned so far. A check that ends early keeps what it has found."""

    name: str  # Of the step.
    system: System
    devices: int  # In all slices.
    problems: list[Problem] = field(default_factory=list)
    state_bytes: int | None = None  # On one device. None until it is counted.
    input_bytes: int = 0  # On one device.
    is_traced: bool = False  # After that, an exception is no longer the step's fault.
    is_lowered: bool = False
    fix_of_failure: str = "Correct the step, or the batch."  # For an exception from the step's own code.

    @property
    def exceeds_memory(self) -> bool:
        return (self.state_bytes or 0) + self.input_bytes > self.system.device_memory

    def add_not_checked(self, rule: str, fix: str) -> None:
        self.problems.append(warning("not-checked", "step", self.name, rule, fix))

    def memory_problems(self) -> Iterator[Problem]:
        if not self.exceeds_memory:
            return
        if (self.state_bytes or 0) > self.system.device_memory:
            fix = "Shard the weights, use an optimizer with less state, or use a TPU with more memory on a device."
        else:
            fix = "Use a smaller batch, narrower dtypes or more devices."
        yield error("out-of-memory", "step", self.name, self.memory_figures(), fix)

    def memory_figures(self) -> str:
        state = self.state_bytes or 0
        return (
            f"each device needs at least {_size(state + self.input_bytes)} "
            f"({_size(state)} of weights and optimizer state, {_size(self.input_bytes)} of inputs), "
            f"and one of a {self.system.name} has {_size(self.system.device_memory)}"
        )


class StepReport(List[Problem]):
    """The warnings, as the other checks return them. It prints as a summary."""

    def __init__(self, warnings: list[Problem], findings: Findings) -> None:
        super().__init__(warnings)
        self._findings = findings

    @property
    def min_bytes(self) -> int | None:
        """A lower bound for the memory that each device needs, or None if it is not known."""
        if self._findings.state_bytes is None:
            return None
        return self._findings.state_bytes + self._findings.input_bytes

    def __repr__(self) -> str:
        findings = self._findings
        lowering = "lowered for XLA" if findings.is_lowered else "not checked in full"
        memory = "not checked" if self.min_bytes is None else findings.memory_figures()
        lines = [
            f"{findings.name} on a {findings.system.name}",
            f"Ops, dtypes and shapes: {lowering}.",
            f"Memory: {memory}.",
            f"Not checked: {_NEVER_CHECKED}.",
        ]
        lines += [f"warning: {problem}" for problem in self]
        return "\n  ".join(lines)


def _size(count: int) -> str:
    return format_amount(count, "bytes")

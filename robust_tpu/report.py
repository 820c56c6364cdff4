"""What a StallError says: short on screen, complete as JSON."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from .units import format_seconds

FORMAT_VERSION = 1
_FRAMES_ON_SCREEN = 5
# How the frames that tell a user nothing begin: ours, and those of `threading`.
_INTERNAL_FRAMES = (os.path.dirname(__file__) + os.sep, f"robust_tpu{os.sep}", threading.__file__)


@dataclass
class StallReport:
    """Where work stopped, and the likely cause. A StallError carries one, and `on_stall` receives it.

    Attributes:
        phase: What the job was doing, such as "step" or "checkpoint".
        idle_seconds: How long it had made no progress.
        deadline_seconds: How long it was allowed to.
        cause: The likely cause, in words.
        advice: What to try.
        last_step: The last completed step, if known.
        last_step_at: The Unix time of that step.
        usual_step_seconds: The median duration of recent steps.
        last_checkpoint: The path of the latest checkpoint, if known.
        details: Further evidence, such as the devices, the master and the last error.
        stacks: Every thread's stack, the most relevant first.
        path: Where the report was saved as JSON: `stall-TIME-PID.json` in the model folder.
        code: A stable name for `cause`. Programs should use this.

    Examples:
        >>> robust_tpu.StallReport("step", idle_seconds=601, deadline_seconds=600).headline
        "no progress for 10 min 1 s in phase 'step' (deadline 10 min 0 s)"
    """

    phase: str
    idle_seconds: float
    deadline_seconds: float
    cause: str = "unknown"
    advice: str = ""
    last_step: int | None = None
    last_step_at: float | None = None
    usual_step_seconds: float | None = None
    last_checkpoint: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    stacks: dict[str, list[str]] = field(default_factory=dict)
    path: str | None = None
    code: str = "unknown"

    @property
    def headline(self) -> str:
        """The idle time, the phase and the deadline, on one line."""
        idle = format_seconds(self.idle_seconds)
        deadline = format_seconds(self.deadline_seconds)
        return f"no progress for {idle} in phase '{self.phase}' (deadline {deadline})"

    @property
    def summary(self) -> str:
        """The cause and the phase, on one line."""
        return f"{self.cause}, in phase '{self.phase}'"

    def to_json(self) -> str:
        """Serialize the report.

        Returns:
            A JSON object with every attribute, and `"version": 1`.
        """
        return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=2, default=str)

    def __str__(self) -> str:
        rows = {
            "likely cause": self.cause,
            "try": self.advice,
            "last step": self._describe_step(),
            "last checkpoint": self.last_checkpoint,
            **self.details,
            "full report": self.path,
        }
        lines = [self.headline]
        lines += [f"  {name}: {value}" for name, value in rows.items() if value]
        if self.stacks:
            first_thread = next(iter(self.stacks))
            lines.append(f"  stack of {first_thread}:")
            lines += [f"    {frame}" for frame in relevant_frames(self.stacks[first_thread])]
        return "\n".join(lines)

    def _describe_step(self) -> str | None:
        if self.last_step is None:
            return None
        text = str(self.last_step)
        if self.last_step_at is not None:
            text += time.strftime(" at %Y-%m-%d %H:%M:%S", time.localtime(self.last_step_at))
        if self.usual_step_seconds is not None:
            text += f" (a step usually takes {format_seconds(self.usual_step_seconds)})"
        return text


def relevant_frames(frames: list[str]) -> list[str]:
    """The last few frames, without our own, and with only the innermost of consecutive frames in one file."""
    external = [frame for frame in frames if not frame.startswith(_INTERNAL_FRAMES)]
    innermost_of_each_file = []
    for _, same_file in itertools.groupby(external, key=_file_of):
        innermost_of_each_file.append(list(same_file)[-1])
    return innermost_of_each_file[-_FRAMES_ON_SCREEN:]


def _file_of(frame: str) -> str:
    return frame.partition(".py:")[0]

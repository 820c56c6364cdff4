"""Every cause of a stall. Programs rely on the codes and the texts, so neither ever changes."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..report import StallReport
from .stacks import Stacks


class Cause(NamedTuple):
    """Why work has stalled: a name for programs, a few words for people, and what to try."""

    code: str
    text: str
    advice: str

    def report(self, phase: str, idle: float, deadline: float, stacks: Stacks, **fields: Any) -> StallReport:
        """A report of a stall with this cause. `fields` are further fields of StallReport."""
        lines = {thread: list(map(str, stack)) for thread, stack in stacks.items()}
        return StallReport(phase, idle, deadline, self.text, self.advice, stacks=lines, code=self.code, **fields)


UNKNOWN = Cause("unknown", "unknown", "See the stack. If this phase really takes this long, raise its timeout.")
INPUT = Cause(
    "input",
    "waiting for input",
    "Run robust_tpu.check_input_fn on the pipeline. Look for empty files, a filter that keeps nothing after "
    "repeat(), an unfed queue or a blocked generator.",
)
WORKER = Cause(
    "worker",
    "worker not answering",
    "Check that the TPU is up and was not preempted, that the address is right, and that this machine is on the "
    "same network. `robust-tpu run` restarts a job after a preemption.",
)
STEP_STUCK = Cause(
    "step-stuck",
    "step not advancing",
    "Steps return, but the step count does not change. Make train_op increment it, as "
    "optimizer.minimize(loss, global_step) does, and check for updates skipped over NaNs.",
)
CPU = Cause(
    "cpu",
    "running on the CPU",
    "The CPU is busy, and there is no GPU or TPU. Fix the install, and add RequireDeviceHook to learn this at once. "
    "If the CPU is intended, raise the timeout, or look for an input that spins with robust_tpu.check_input_fn.",
)
RESET_LOOP = Cause(
    "reset-loop",
    "session keeps resetting",
    "Each new session fails before it gets past the last one. See the last error, and the worker's log.",
)
MODEL_FN = Cause("model-fn", "blocked in model_fn", "See the stack. If the graph is that large, raise startup_timeout.")
HOOK = Cause("hook", "blocked in a hook", "See the stack. If the hook really takes this long, raise the timeout.")
CHECKPOINT = Cause(
    "checkpoint",
    "checkpoint not finishing",
    "Check that the model folder can be written. If a save really takes this long, raise startup_timeout.",
)
COMPILE = Cause(
    "compile",
    "compilation not finishing",
    "See the stack. A Python loop in a compiled function is unrolled. If it takes this long, raise startup_timeout.",
)
PEER = Cause(
    "peer",
    "waiting for another host",
    "Another host has not reached this collective or barrier. See its log, and check that all hosts get the same "
    "number of batches. `robust-tpu run` on each host names it.",
)
NOT_JOINED = Cause(
    "not-joined",
    "other hosts have not joined",
    "Start the command on every host, with the same coordinator address and number of processes.",
)
BACKEND = Cause(
    "backend",
    "the devices are not starting",
    "A TPU starts only once every host of its slice has asked for it: start the command on all of them. On one host, "
    "look for another process that holds the device.",
)
ENDLESS = Cause("endless-evaluation", "evaluation has no end", "Give it a number of steps, or remove repeat().")
NATIVE_CODE = Cause(
    "native-code",
    "native code does not return, or holds the GIL",
    "See the stacks. Watchdog.call and guard can raise out of native code, unless it holds the GIL.",
)
STORAGE = Cause("storage", "the disk or bucket does not answer", "Check the network and the credentials.")

# In prepare_tfds.
IMPORT = Cause("import", "an import or the builder's constructor is blocked", "See the stack.")
OTHER_PREPARE = Cause("other-prepare", "another prepare holds this dataset and is stuck", "End it, and run again.")
DOWNLOAD = Cause("download", "the server has stopped sending", "Run again: the download resumes if the server allows.")
BUILDER = Cause(
    "builder",
    "the builder is blocked, or computes for long without reading or yielding",
    "See the stack. If that is healthy work, raise stall_timeout.",
)

# In the supervisor, which adds what it knows to the text.
FROZEN = Cause("frozen", "frozen or holding the GIL", "See the stacks.")
NO_PROGRESS = Cause("no-progress", "no heartbeat and no new checkpoint", "Check --model-dir, or raise the timeouts.")
TPU = Cause("tpu-not-ready", "the TPU is not ready", "Rerun this command later, or raise --recovery-timeout.")

"""One attempt on a virtual clock. The state and the judge are the product's, and their actions cost no time."""

from robust_tpu.base.messages import Heartbeat, Lifecycle, Liveness, PhaseKind
from robust_tpu.model_dir.folder import Change
from robust_tpu.model_dir.journal import Past
from robust_tpu.supervise import attempt_records, events, judge
from robust_tpu.supervise.outcomes import Ending
from robust_tpu.supervise.settings import RunSettings
from robust_tpu.supervise.state import AttemptState, Start
from robust_tpu.watch.options import Options

PID = 1


def make_settings(step_timeout=100, startup_timeout=1000, checkpoint_timeout=300, **flags):
    options = Options.pick_from(
        {"step_timeout": step_timeout, "startup_timeout": startup_timeout, "model_dir": "model", **flags}
    )
    supervisor_flags = {name: value for name, value in flags.items() if not hasattr(options, name)}
    return RunSettings(["train"], options, checkpoint_timeout, **supervisor_flags)


def make_start(checkpoints=(), series=None, past=()):
    return Start("run", 1, Past(list(past), series), dict(checkpoints), started_at=0.0)


class VirtualAttempt:
    """Sends events to the state, and asks the judge after each. Most methods return the attempt, for chaining.

    `ending` is set once the judge has ended the attempt. `stacks` and `cpu_share` are what the judge finds if it asks.
    """

    def __init__(self, settings=None, start=None):
        self.settings = settings or make_settings()
        self.state = AttemptState(self.settings, start or make_start())
        self.now = 0.0
        self.ending = None
        self.actions = []  # The judge's actions that have changed a process.
        self.stacks = {}
        self.cpu_share = 0.0
        self._beats = {}
        self.send(events.Started(PID))

    def send(self, event):
        self.state.apply(event, self.now)
        return self._judge()

    def beat(self, pid=PID, active=1, **fields):
        """Change a process's heartbeat, and send it. A field may belong to any of its parts.

        `active` is added to the heartbeat's count of activity.
        """
        beat = self._beats.get(pid) or Heartbeat(pid)
        if "phase" in fields:
            phase = fields["phase"]
            fields["phase_kind"] = PhaseKind.from_name(phase) if phase else None
        liveness = beat.liveness._replace(activity=beat.liveness.activity + active, **_fields_of(fields, Liveness))
        lifecycle = beat.lifecycle._replace(**_fields_of(fields, Lifecycle))
        self._beats[pid] = beat._replace(liveness=liveness, lifecycle=lifecycle, **_fields_of(fields, Heartbeat))
        return self.send(self._beats[pid])

    def save(self, saved, series="/#"):
        return self.send(Change({series: saved}, saved.name))

    def exit(self, code):
        for process in self.state.running:
            self.state.apply(events.Disconnected(process.pid), self.now)
        return self.send(events.Exited(code))

    def at(self, now):
        """Jump to a time, without asking the judge."""
        self.now = now
        return self

    def wait(self, seconds, tick=1.0):
        """Let time pass with no event, until the attempt ends."""
        until = self.now + seconds
        while self.now < until and self.ending is None:
            self.now = min(self.now + tick, until)
            self._judge()
        return self

    def record(self, ending=None):
        checkpoints = self.state.checkpoints.latest
        return attempt_records.attempt(self.state, self.settings, ending or self.ending, self.now, checkpoints)

    def _judge(self):
        while self.ending is None:
            action = judge.judge(self.state, self.settings, self.now)
            if isinstance(action, events.Wait):
                break
            if isinstance(action, Ending):
                self.ending = action
            else:
                self.state.apply(self._perform(action), self.now)
        return self

    def _perform(self, action):
        """Returns the event that answers the action."""
        if isinstance(action, events.ListFolder):
            return events.FolderListed(self.cpu_share * self.now)
        if isinstance(action, events.ReadStacks):
            return events.StacksRead({process.pid: self.stacks for process in self.state.running})
        self.actions.append(action)
        if isinstance(action, events.Release):
            return events.Released(action.pid)
        return events.Disconnected(action.pid)


def _fields_of(fields, part):
    return {name: value for name, value in fields.items() if name in part._fields}

"""Made-up jobs with known timings, acted out for the real supervisor's state on a virtual clock."""

import dataclasses
import json

from robust_tpu.model_dir import attempts, layouts, status
from robust_tpu.model_dir.journal import Past
from robust_tpu.model_dir.layouts import Saved
from robust_tpu.supervise import attempt_records
from robust_tpu.supervise.outcomes import Ending
from robust_tpu.supervise.state import Start
from tests.simulator.attempt import VirtualAttempt, make_settings

CRASH = Ending("failed", "killed by SIGKILL", 137)
FINISH = Ending("finished", "", 0)
HANG = Ending("stalled", "waiting for input, in phase 'step'", 75)
LAUNCH = 1_780_000_000.0


class Job:
    """Its steps take a second each. `history` has the attempts that have ended."""

    def __init__(self):
        self.history = []
        self.checkpoints = {}
        self.clock = LAUNCH

    def start(self, step=0, startup=10, wait=0.0, run="run"):
        """A `wait` before an attempt of a new `run` is time with no supervisor."""
        own = [attempt for attempt in self.history if attempt.run == run]
        self.clock += wait
        own_wait = wait if own else 0.0
        start = Start(run, len(own) + 1, Past(self.history, None), dict(self.checkpoints), self.clock, own_wait)
        self.attempt = VirtualAttempt(make_settings(600, 1800), start)
        self.step = step
        self.attempt.beat(phase="startup", seconds_left=1800).at(startup)
        return self.beat(phase="step", first_step=step, step=step, input_share=0.0)

    def beat(self, **fields):
        self.attempt.beat(**{"seconds_left": 600, "idle": 0.0, **fields})
        return self

    def train(self, steps, **fields):
        for _ in range(steps):
            self.step += 1
            self.attempt.at(self.attempt.now + 1)
            self.beat(phase="step", step=self.step, **fields)
        return self

    def stay(self, seconds, **fields):
        for second in range(seconds):
            self.beat(idle=second, **fields).attempt.at(self.attempt.now + 1)
        return self

    def save(self, folder="", number=None):
        """The checkpoint is named after the step or, given a `number`, after that epoch."""
        if number is None:
            name = f"step-{self.step}"
            meaning = layouts.STEP
        else:
            name = f"epoch-{number}"
            meaning = layouts.COUNT
        saved = Saved(f"{folder}/{name}".lstrip("/"), number or self.step, meaning, self.clock + self.attempt.now)
        self.checkpoints[layouts.series_of(saved.name)] = saved
        self.attempt.save(saved, layouts.series_of(saved.name))
        return self

    def so_far(self):
        return attempt_records.so_far(self.attempt.state, self.attempt.settings, self.attempt.now)

    def end(self, ending=CRASH, **changes):
        if ending.outcome == "stalled":
            self.attempt.state.vitals.end_in_stall(self.attempt.now)
        record = dataclasses.replace(self.attempt.record(ending), final=ending is FINISH)
        self.history.append(dataclasses.replace(record, **changes))
        self.clock += self.attempt.now
        return self

    def files(self, hosts=1, skew=0.0, culprit=None):
        """What its supervisors would have left, by path. Each host's clock is `skew` ahead of the one before."""
        files = {}
        last = self.history[-1]
        for host in range(hosts):
            lines = []
            for round, attempt in enumerate(self.history, start=1):
                pod_round = round if hosts > 1 else 0
                place = {"host": host, "host_count": hosts, "round": pod_round, "culprit": culprit}
                moved = dataclasses.replace(attempt, started_at=attempt.started_at + host * skew, **place)
                lines.append(json.dumps(moved.to_record()))
            files[attempts.log_file(host, hosts)] = "\n".join([*lines, ""]).encode()
            ending = {"outcome": last.outcome, "cause": last.cause, "updated_at": self.clock + host * skew}
            own = status.HostStatus(
                host, hosts, f"vm-{host}", last.run, state=status.EXITED, step=last.last_step, **ending
            )
            files[f"{status.FOLDER}/{own.file_name}"] = status.encode(own)
        if hosts > 1:
            verdict = {"outcome": last.outcome, "host": culprit, "what": "is waiting for input", "restart": False}
            pod = {"version": 1, "host_count": hosts, "run": last.run, "stage": "done", "verdict": verdict}
            files[f"{status.FOLDER}/{status.POD_FILE}"] = json.dumps(pod).encode()
        return files

    def write(self, folder, **options):
        for name, content in self.files(**options).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return str(folder)

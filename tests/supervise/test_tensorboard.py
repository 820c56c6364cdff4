"""The step and the loss of a command that only writes TensorBoard's event files."""

import sys

import pytest

from robust_tpu.model_dir.event_files import Curve
from tests.model_dir.folders import looked_at
from tests.support import processes

pytestmark = pytest.mark.stacks("estimator")

# TensorBoard's own writer, as PyTorch uses it. Under -I, the Python is not guarded.
LOGS = """
import sys
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
import os, socket, time
os.makedirs(sys.argv[1], exist_ok=True)
name = f"{sys.argv[1]}/events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}.0"
writer = RecordWriter(open(name, "wb", buffering=0))
for step in range(10, 101, 10):
    values = {"train/loss": 1.0, "train/grad_norm": 1.0, **({sys.argv[2]: float("nan")} if step >= 70 else {})}
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
    writer.write(Event(wall_time=1, step=step, summary=summary).SerializeToString())
"""


def logging_nan_in(tag, folder, then=""):
    return [sys.executable, "-I", "-c", LOGS + then, folder, tag]


@pytest.mark.parametrize(
    ("tag", "code", "cause"),
    [
        ("train/loss", 65, "the loss is NaN at step 70, in the TensorBoard scalar 'train/loss'"),
        ("train/grad_norm", 0, ""),
    ],
)
def test_only_a_loss_of_nan_stops_the_command(job, tag, code, cause):
    result = job.run(logging_nan_in(tag, job.model_dir / "runs"), "--stop-on-nan", "--until-step", 100)
    assert (result.returncode, job.logged("cause"), job.logged("last_step")) == (code, [cause], [100])
    assert result.stderr.count("--stop-on-nan watches the TensorBoard scalar 'train/loss'") == 1


def test_the_events_of_another_process_are_not_the_commands(job):
    script = "mark('up')\nwhile not (here / 'logged').exists(): time.sleep(0.01)"
    with job.started(job.python(script), "--stop-on-nan") as run:
        job.wait_for("up")
        then = f"open({str(job.folder / 'logged')!r}, 'w').close(); time.sleep(600)"
        with processes.started(*logging_nan_in("train/loss", job.model_dir / "other", then)):
            assert run.wait(60) == 0
    assert job.logged("last_step") == [None]


def test_tensorflows_scalars_are_read_as_the_file_grows_and_past_a_large_event(tmp_path):
    import tensorflow as tf

    folder = looked_at(tmp_path)
    writer = tf.summary.create_file_writer(str(tmp_path))

    def curves_after(steps, value):
        with writer.as_default():
            for step in steps:
                tf.summary.write("notes", "x" * (9 << 20), step)
                tf.summary.write("loss", tf.constant(value(step), tf.float64), step)
        writer.flush()
        folder.refresh()
        return [curve._replace(file="") for curve in folder.changes.pop().curves]

    assert curves_after([1, 2], float) == [Curve("", "loss", 1, 2, None, finite_step=2, value=2.0)]
    assert [curve[:5] for curve in curves_after([3, 4], lambda step: float("nan"))] == [("", "loss", 3, 4, 3)]

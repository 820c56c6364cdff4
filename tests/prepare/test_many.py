"""`robust-tpu prepare` with many datasets: shared workers, --jobs and --all-configs."""

import signal
import sys
import textwrap

import psutil
import pytest

from robust_tpu.base.process_tree import is_alive
from tests.support.processes import cli, started, wait_until

from .builders import examples, leftovers

pytestmark = pytest.mark.stacks("estimator")

MODULE = """
    import os, pathlib, time
    import tensorflow_datasets as tfds

    class Pid(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=name) for name in ("de", "en")]

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            pathlib.Path(self.name + ".began").touch()
            while not os.path.exists(getattr(self, "awaits", ".")):
                time.sleep(0.05)
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"text": str(os.getpid())}

    class Left(Pid):
        awaits = "right.began"

    class Right(Pid):
        awaits = "left.began"

    class Blocked(Pid):
        awaits = "never"
"""
PREPARE = ("prepare", "--module-import", "mine", "--data-dir", "data", "--offline")


@pytest.fixture(autouse=True)
def module(tmp_path):
    (tmp_path / "mine.py").write_text(textwrap.dedent(MODULE))


def test_datasets_are_built_at_once_and_a_worker_is_reused(tmp_path, data_dir):
    result = cli(*PREPARE, "left", "right/en", "nonesuch", "--jobs", 2, "--all-configs", cwd=tmp_path)
    assert result.returncode == 78, result.stderr
    pids = {
        str(file.parents[1].relative_to(data_dir)): examples(file.parent) for file in data_dir.rglob("features.json")
    }
    assert sorted(pids) == ["left/de", "left/en", "right/en"]
    assert len({pid["train"][0] for pid in pids.values()}) == 2


def test_ctrl_c_ends_every_job(tmp_path, data_dir):
    with started(sys.executable, "-m", "robust_tpu", *PREPARE, "blocked", "left", "--jobs", 2, cwd=tmp_path) as command:
        wait_until(lambda: len(list(tmp_path.glob("*.began"))) == 2)
        children = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(signal.SIGINT)
        assert command.wait(30) == 130
        wait_until(lambda: not any(is_alive(child.pid) for child in children))
    assert not leftovers(data_dir)

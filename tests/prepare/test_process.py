"""The build process: stalls, crashes, Ctrl-C, rivals, and builders that it cannot import."""

import ctypes
import json
import os
import signal
import socket
import sys
import textwrap
import threading
import time

import psutil
import pytest

from robust_tpu import ConfigError, PrepareError, StallError
from robust_tpu.base.process_tree import is_alive
from tests.support.processes import started, wait_until

from .builders import DATASET, Toy, archive, examples, leftovers, toy, unpacking
from .origin import hang, trickle

pytestmark = pytest.mark.stacks("estimator", "current")

SCRIPT = """
    import sys
    import robust_tpu
    import tensorflow_datasets as tfds

    SUFFIX = "!"

    class Toy(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return {"train": self._generate_examples(manager.download(URL))}

        def _generate_examples(self, file):
            yield 0, {"text": file.read_text() + SUFFIX}

    URL = sys.argv[1]
    robust_tpu.prepare_tfds("toy", data_dir=sys.argv[2], progress="json")
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    return tmp_path / "script.py"


def read_until(process, **wanted):
    for line in process.stdout:
        if wanted.items() <= json.loads(line).items():
            return
    raise AssertionError(process.stderr.read())


@pytest.mark.stacks("estimator")
def test_a_blocked_builder_is_a_stall_and_slow_work_is_not(prepare_apart, origin, events, data_dir, tmp_path):
    url = origin.serve("a.txt", b"x" * 100, [trickle(pieces=10, pause=0.4)])

    def three_then_blocked(manager):
        manager.download(url)
        with open("/dev/zero", "rb", buffering=0) as large_file:
            for _ in range(20):
                large_file.read(2**20)
                time.sleep(0.2)
        print("a word from the builder")
        (tmp_path / "pid").write_text(str(psutil.Popen(["sleep", "600"], start_new_session=True).pid))
        yield from "abc"
        time.sleep(0.5)
        ctypes.PyDLL(None).sleep(600)  # It holds the GIL.

    times, children = [], psutil.Process().children()
    with pytest.raises(StallError) as caught:
        prepare_apart(
            toy(three_then_blocked),
            stall_timeout=3,
            report_every=0.5,
            on_progress=lambda event: (events.append(event), times.append(time.monotonic())),
        )
    assert caught.value.report.phase == "generate"
    assert "3 examples" in str(caught.value)
    assert "in three_then_blocked" in str(caught.value)
    assert (events[-1].done, events[-1].advancing) == (3, False)
    assert any(event.phase == "download" and event.advancing and event.eta for event in events)
    assert "a word from the builder" in events.notes()
    assert len(times) > (times[-1] - times[0]) / 1.0
    assert not is_alive(int((tmp_path / "pid").read_text()))
    assert psutil.Process().children() == children
    assert not leftovers(data_dir)


@pytest.mark.stacks("current")
def test_a_stalled_server_is_a_stall_with_the_downloads_stack(prepare_apart, origin):
    with pytest.raises(StallError, match="phase 'download'") as caught:
        prepare_apart(unpacking(origin.serve("a.tar.gz", archive(), [hang(100)])), stall_timeout=2)
    assert "transfer.py" in "".join(next(iter(caught.value.report.stacks.values())))


@pytest.mark.stacks("current")
def test_a_crash_is_named_with_its_last_output(prepare_apart):
    def crash(_):
        os.write(2, b"out of luck")
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(PrepareError, match=r"(?s)killed by SIGKILL.*out of memory.*out of luck"):
        prepare_apart(toy(crash))


@pytest.mark.stacks("estimator")
def test_offline_holds_for_the_builders_own_code(prepare_apart):
    with pytest.raises(PrepareError, match=r"tried to reach data\.invalid"):
        # With this flag, nothing is looked up even if the guard fails.
        prepare_apart(toy(lambda _: socket.getaddrinfo("data.invalid", 80, flags=socket.AI_NUMERICHOST)), offline=True)


def test_a_builder_that_cannot_be_sent_is_refused(prepare_apart):
    with pytest.raises(ConfigError, match="cannot be sent to the build process"):
        prepare_apart(toy(lock=threading.Lock()))


def test_a_builders_module_cannot_prepare_it_again(prepare_apart, data_dir, monkeypatch):
    monkeypatch.setenv("ROBUST_TPU_BUILDING", str(data_dir / DATASET))
    with pytest.raises(ConfigError, match="prepared again"):
        prepare_apart(Toy)


@pytest.mark.stacks("current")
def test_ctrl_c_ends_a_stalled_download(script, origin, data_dir):
    with started(sys.executable, script, origin.serve("a.txt", b"text", [hang(2)]), data_dir) as process:
        read_until(process, phase="download", done=0)
        tree = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(timeout=30) == -signal.SIGINT
        assert tree
        assert not any(is_alive(member.pid) for member in tree)


@pytest.mark.stacks("estimator")
def test_a_scripts_builder_survives_a_rival_and_kill_9(script, prepare_apart, origin, data_dir):
    """The script holds the dataset, a second prepare waits, and takes over when the script is killed."""
    url = origin.serve("a.txt", b"text", [hang(2)])
    with started(sys.executable, script, url, data_dir) as process:
        wait_until(lambda: origin.requests)
        tree = psutil.Process(process.pid).children(recursive=True)
        prepare_apart(unpacking(url), on_progress=lambda event: event.phase == "wait" and process.kill())
        assert process.wait() == -signal.SIGKILL
        assert not any(is_alive(member.pid) for member in tree)
    assert origin.requests[-1] == ("a.txt", "bytes=2-")
    assert examples(data_dir / DATASET) == {"train": ["text"]}
    assert not leftovers(data_dir)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param("import script", id="while its module is imported", marks=pytest.mark.stacks("estimator")),
        pytest.param(textwrap.dedent(SCRIPT), id="with no file, as in a notebook", marks=pytest.mark.stacks("current")),
    ],
)
def test_two_prepares_at_once_both_succeed(script, prepare, origin, data_dir, code):
    url = origin.serve("a.txt", b"text", [hang(2)])
    with started(sys.executable, "-c", code, url, data_dir, cwd=script.parent) as process:
        wait_until(lambda: origin.requests or process.poll() is not None)
        prepare(unpacking(url), on_progress=lambda event: event.phase == "wait" and origin.released.set())
        assert process.wait() == 0, process.stderr.read()
    assert examples(data_dir / DATASET) == {"train": ["text!"]}
    assert len(origin.requests) == 1
    assert not leftovers(data_dir)

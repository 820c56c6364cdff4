"""kill -9 at any moment, on a disk and in a bucket."""

import itertools
import shutil
import threading

import pytest

from tests.support.bucket import Bucket

from .builders import DATASET, archive, examples, files_in, leftovers
from .forker import forker

pytestmark = pytest.mark.stacks("estimator", "current")

SHARDS = [f"{DATASET}/toy-train.tfrecord-0000{number}-of-00002" for number in range(2)]
INFO = f"{DATASET}/dataset_info.json"
WHOLE = [INFO, f"{DATASET}/features.json", *SHARDS]


@pytest.fixture(scope="module")
def shared():
    with Bucket() as bucket, forker(bucket.tensorflow_env()) as forks:
        yield bucket, forks


@pytest.fixture
def forks(shared):
    return shared[1]


@pytest.fixture
def bucket(shared):
    shared[0].empty()
    shared[0].requests.clear()
    shared[0].before = None
    return shared[0]


@pytest.fixture
def url(origin):
    return origin.serve("a.tar.gz", archive())


def names(bucket):
    return [name for name in bucket.objects if not name.endswith("/")]  # TensorFlow marks folders with such objects.


def kill_before_change(bucket, forks, number):
    changes = itertools.count(1)

    def before(request):
        if request.operation in ("write", "copy", "delete") and next(changes) == number:
            forks.kill()
            return 503
        return None

    bucket.before = before


def test_on_disk_in_each_phase(forks, url, data_dir):
    for phase in ("download", "checksum", "extract", "generate", "write", "verify", "publish"):
        assert forks.run(data_dir=str(data_dir), url=url, die_in=phase) == "killed"
        assert leftovers(data_dir)
        assert (data_dir / DATASET).exists() == (phase == "publish")
    assert forks.run(data_dir=str(data_dir), url=url) == "ready"
    assert files_in(data_dir) == WHOLE
    assert len(set(examples(data_dir / DATASET)["train"])) == 20
    assert not leftovers(data_dir)


@pytest.mark.stacks("current")
def test_on_disk_at_each_step_of_a_repair(forks, url, data_dir, tmp_path):
    order = {"data_dir": str(data_dir), "url": url}
    assert forks.run(**order) == "ready"
    (data_dir / SHARDS[0]).unlink()
    (data_dir / DATASET / "notes.txt").write_text("mine")
    shutil.copytree(data_dir, tmp_path / "damaged")
    for step in itertools.count(1):
        outcome = forks.run(**order, die_at_move=step)
        assert (data_dir / SHARDS[1]).exists()
        assert forks.run(**order) == "ready"
        assert files_in(data_dir) == sorted([*WHOLE, f"{DATASET}/notes.txt"])
        assert not leftovers(data_dir)
        if outcome != "killed":
            break
        shutil.rmtree(data_dir)
        shutil.copytree(tmp_path / "damaged", data_dir)
    assert (outcome, step > 8) == ("ready", True)


# The current TensorFlow has no gs:// client that the emulator can serve, and TFDS writes shards with that.
@pytest.mark.parametrize("direct", [False, pytest.param(True, marks=pytest.mark.stacks("estimator"))])
def test_a_bucket_gets_what_a_disk_gets(forks, bucket, url, data_dir, direct):
    on_disk = forks.run(data_dir=str(data_dir), url=url)
    assert (on_disk, forks.run(data_dir=bucket.url(), url=url, direct=direct)) == ("ready", "ready")
    assert names(bucket) == WHOLE
    assert any("incomplete" in request.name and "tfrecord" in request.name for request in bucket.requests) == direct
    assert direct or len(bucket.requests) < 100
    assert [bucket.objects[name] for name in SHARDS] == [(data_dir / name).read_bytes() for name in SHARDS]
    bucket.requests.clear()
    assert forks.run(data_dir=bucket.url(), url=url) == "ready"
    assert {request.operation for request in bucket.requests} <= {"bucket", "list", "stat", "read"}
    assert not any(request.operation == "read" and request.name in SHARDS for request in bucket.requests)


@pytest.mark.parametrize("damaged", [False, True])
def test_in_a_bucket_at_each_change(forks, bucket, url, data_dir, stack, damaged):
    order = {"data_dir": bucket.url(), "url": url}
    assert forks.run(**order) == "ready"
    whole = {name: bucket.objects[name] for name in SHARDS}
    start = {name: bucket.objects[name] for name in WHOLE[:-1]} if damaged else {}
    for step in itertools.count(1 if stack == "estimator" else 2, 2):  # The stacks share the steps.
        bucket.empty()
        bucket.objects.update(start)
        kill_before_change(bucket, forks, step)
        outcome = forks.run(**order)
        bucket.before = None
        if damaged:
            assert bucket.objects[SHARDS[0]] == whole[SHARDS[0]]
        elif INFO in bucket.objects:
            assert set(WHOLE) <= set(bucket.objects)
        assert forks.run(**order) == "ready"
        assert names(bucket) == WHOLE
        assert not [name for name in bucket.objects if "incomplete" in name]
        assert {name: bucket.objects[name] for name in SHARDS} == whole
        assert not leftovers(data_dir)
        if outcome != "killed":
            break
    assert (outcome, step > 5) == ("ready", True)


@pytest.mark.stacks("estimator")
def test_a_clusters_inputs_are_unpacked_into_the_bucket_whole(forks, bucket, url):
    def die_while_uploading(request):
        return (forks.kill() or 503) if request.name.endswith("/010.txt") and request.operation == "write" else None

    bucket.before = die_while_uploading
    assert forks.run(data_dir=bucket.url(), url=url, cluster=True) == "killed"
    bucket.before = None
    assert forks.run(data_dir=bucket.url(), url=url, cluster=True) == "ready"
    assert sum(bucket.objects[name].count(bucket.url("downloads").encode()) for name in SHARDS) == 20
    assert not [name for name in bucket.objects if "incomplete" in name or ".tmp" in name]


def test_shards_are_uploaded_in_parallel(forks, bucket, url):
    together = threading.Barrier(len(SHARDS), timeout=20)

    def before(request):
        if request.operation == "write" and request.name in SHARDS:
            together.wait()

    bucket.before = before
    assert forks.run(data_dir=bucket.url(), url=url) == "ready"
    assert not together.broken


def test_a_bucket_that_refuses_is_named_before_downloading(forks, bucket, url, origin):
    bucket.before = lambda request: 403 if request.operation in ("write", "start upload") else None
    assert forks.run(data_dir=bucket.url(), url=url).startswith("PrepareError")
    assert not origin.requests


def test_a_bucket_that_hangs_is_a_stall(forks, bucket, url, origin):
    bucket.before = lambda request: origin.released.wait() and 503
    assert "in phase 'verify'" in forks.run(data_dir=bucket.url(), url=url, stall_timeout=1)

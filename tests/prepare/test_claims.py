"""Claims from other machines, which only their age can show to be dead."""

import json
import sys
import threading
import time

import pytest

from robust_tpu.base.meter import Meter
from robust_tpu.prepare import claims, tfds_paths
from tests.support.bucket import Bucket
from tests.support.processes import started, wait_until

from .builders import DATASET, Toy, examples, leftovers, toy

pytestmark = pytest.mark.stacks("estimator", "current")

ELSEWHERE = "0000abcd-1-0000"
WAITER = """
import sys, tensorflow
from etils import epath
from robust_tpu.base.meter import Meter
from robust_tpu.prepare import claims
claims._POLL_SECONDS = 0.05
with claims.Claim(claims.Site(epath.Path(sys.argv[1]), "1.0.0"), Meter()):
    pass
"""


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(claims, "_POLL_SECONDS", 0.05)


@pytest.fixture
def site(data_dir):
    return claims.Site(tfds_paths.path(data_dir / "toy"), "1.0.0")


def claim_from_elsewhere(site, age):
    site.work_folder(ELSEWHERE).mkdir(parents=True)
    site.claim_file(ELSEWHERE).write_text(json.dumps({"version": 1, "time": time.time() - age, "advances": 0}))


def test_a_dead_machines_claim_is_waited_out_and_is_no_stall(prepare, site, data_dir, events):
    claim_from_elsewhere(site, age=claims.LEASE_SECONDS - 3)
    prepare(Toy, stall_timeout=2)
    assert "another prepare is running" in events.notes()
    assert not leftovers(data_dir)


def test_a_live_machines_work_is_left_alone(site):
    claim_from_elsewhere(site, age=0)
    assert site.sweep() == [ELSEWHERE]
    assert site.work_folder(ELSEWHERE).exists()


def test_a_claim_is_renewed_with_its_progress(site, monkeypatch):
    monkeypatch.setattr(claims, "_RENEW_SECONDS", 0.01)
    meter = Meter()
    with claims.Claim(site, meter):
        meter.advances += 10**9
        wait_until(lambda: site.live_claim(site.owners()[0]).get("advances", 0) > 10**9)
    assert not site.owners()


def test_one_rival_at_a_time_holds_a_site(site):
    holders, seen = [], []

    def hold():
        with claims.Claim(site, Meter()):
            holders.append(1)
            time.sleep(0.02)
            seen.append(len(holders))
            holders.pop()

    rivals = [threading.Thread(target=hold) for _ in range(6)]
    for rival in rivals:
        rival.start()
    for rival in rivals:
        rival.join()
    assert seen == [1] * 6


def test_a_build_that_was_taken_for_dead_starts_again(prepare, site, data_dir, events):
    runs = []

    def texts(_):
        runs.append(1)
        if len(runs) == 1:
            site.claim_file(site.owners()[0]).unlink()
            raise FileNotFoundError("a rival has removed the work folder")
        return [len(runs)]

    prepare(toy(texts))
    assert examples(data_dir / DATASET) == {"train": ["2"]}
    assert "starting again" in events.notes()
    assert not leftovers(data_dir)


@pytest.mark.stacks("estimator")
def test_a_claim_in_a_bucket_may_change_its_size_while_tensorflow_caches_it():
    name = f"toy/incomplete.robust_tpu.1.0.0.{ELSEWHERE}.claim"
    with Bucket() as bucket:

        def reads():
            return sum(request.operation == "read" and request.name == name for request in list(bucket.requests))

        def renew(advances):
            bucket.objects[name] = json.dumps({"version": 1, "time": time.time(), "advances": advances}).encode()
            before = reads()
            wait_until(lambda: reads() > before + 1 or waiter.poll() is not None)

        bucket.objects[name] = json.dumps({"version": 1, "time": time.time(), "advances": 0}).encode()
        with started(sys.executable, "-c", WAITER, bucket.url("toy"), env=bucket.tensorflow_env()) as waiter:
            for advances in (10**9, 1, 10**18):
                renew(advances)
            assert waiter.poll() is None, waiter.stderr.read()
            del bucket.objects[name]
            assert waiter.wait(60) == 0, waiter.stderr.read()

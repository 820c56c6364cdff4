"""The look-up in TFDS's public bucket, for which a local folder stands."""

import os
import shutil

import pytest
from tensorflow_datasets.core.utils import gcs_utils

from robust_tpu import PrepareError
from robust_tpu.base.meter import Meter
from robust_tpu.prepare.options import PrepareOptions
from robust_tpu.prepare.plan import make_plan

from .builders import DATASET, Toy, examples, toy

pytestmark = pytest.mark.stacks("estimator", "current")


def public(texts=None):
    return toy(texts, __module__="tensorflow_datasets.text.toy", url_infos=None)


@pytest.fixture
def bucket(prepare, tmp_path, monkeypatch):
    """It holds the metadata of toy."""
    prepare(Toy, data_dir=tmp_path / "public/dataset_info")
    shutil.copytree(tmp_path / "public/dataset_info", tmp_path / "whole")
    for shard in (tmp_path / "public/dataset_info" / DATASET).glob("*-of-*"):
        shard.unlink()
    monkeypatch.setattr(gcs_utils, "GCS_ROOT_DIR", str(tmp_path / "public"))
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)
    return tmp_path / "public"


def test_it_gives_generation_a_total(prepare, bucket, events):
    events.clear()
    prepare(public())
    assert events.finished("look-up")[0].done == 2
    assert [event.total for event in events.finished("generate") if event.done] == [40, 10]
    assert gcs_utils._is_gcs_disabled is False


def test_a_ready_made_copy_is_taken(prepare, bucket, data_dir, tmp_path):
    (tmp_path / "whole").rename(bucket / "datasets")
    prepare(public(lambda _: [1 / 0]))
    assert examples(data_dir / DATASET) == examples(bucket / "datasets" / DATASET)


def test_a_bucket_that_hangs_is_waited_for_once(prepare, bucket, events, tmp_path):
    pipe = bucket / "dataset_info" / DATASET / "hangs"
    os.mkfifo(pipe)
    prepare(public(), lookup_timeout=0.2)
    prepare(public(), data_dir=tmp_path / "other")
    assert events.notes().count("no answer in 200 ms") == 1
    pipe.write_bytes(b"")


@pytest.mark.parametrize("options", [{"offline": True}, {"lookup_timeout": 0}])
def test_it_can_be_turned_off(prepare, bucket, monkeypatch, options):
    asked = []
    monkeypatch.setattr(gcs_utils, "exists", asked.append)
    monkeypatch.setattr("robust_tpu.prepare.plan._fetch_entry", lambda *call: asked.append(call))
    prepare(public(), **options)
    assert not asked
    assert gcs_utils._is_gcs_disabled is False


def test_output_that_cannot_fit_is_refused(prepare, bucket, monkeypatch):
    monkeypatch.setattr("robust_tpu.prepare.resources.free_space", lambda _: 100)
    with pytest.raises(PrepareError, match=r"\+ output \d+ bytes\), 100 bytes free"):
        prepare(public())


@pytest.mark.parametrize(("free", "direct"), [(10**6, False), (100, True)])
def test_output_too_large_for_scratch_goes_straight_to_a_bucket(bucket, data_dir, monkeypatch, free, direct):
    monkeypatch.setattr("robust_tpu.prepare.resources.free_space", lambda _: free)
    for module in ("plan", "resources"):
        monkeypatch.setattr(f"robust_tpu.prepare.{module}.is_remote", lambda path: str(data_dir) in str(path))
    plan = make_plan(public(), PrepareOptions(data_dir=data_dir), Meter())
    assert (plan.direct, plan.obstacles) == (direct, [])

"""Beam builders, on Beam's real local runner."""

import itertools

import pytest
import tensorflow_datasets as tfds
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from robust_tpu import PrepareError, StallError
from robust_tpu.base.meter import Meter
from robust_tpu.prepare import beam as our_beam
from robust_tpu.prepare.build import beam_progress
from tests.support.processes import wait_until

from .builders import DATASET, Toy, archive, examples, files_in, leftovers, texts_in, toy
from .pipelines import (
    Cluster,
    beamed,
    dataflow_result,
    lazy_pipeline,
    numbers,
    pipeline_of,
    portable_result,
    unpacked_paths,
)

pytestmark = pytest.mark.stacks("estimator", "current")


def test_the_users_runner_and_options_give_stocks_examples_with_progress(prepare_apart, events, data_dir, tmp_path):
    builder = beamed(numbers)
    prepare_apart(builder, beam_runner=FnApiRunner(), beam_options=["--direct_num_workers=2"], report_every=0.2)
    config = tfds.download.DownloadConfig(beam_runner=FnApiRunner())
    builder(data_dir=tmp_path / "stock").download_and_prepare(download_config=config)
    assert examples(data_dir / DATASET) == examples(tmp_path / "stock" / DATASET)
    assert any(0 < event.done < 50 for event in events if event.phase == "generate")
    assert events.finished("generate")[-1].done == 50
    assert "No runner" not in events.notes()
    assert not leftovers(data_dir)


@pytest.mark.stacks("current")
def test_a_blocked_pipeline_is_a_stall_and_no_runner_is_a_warning(prepare_apart, events):
    with pytest.raises(StallError, match=r"(?s)phase 'generate'.*in slowly"):
        prepare_apart(beamed(lambda _: ["block"]), stall_timeout=6)
    assert "No runner is given" in events.notes()


def test_a_clusters_workers_get_shared_downloads_and_report_by_metrics(prepare, origin, data_dir, events, monkeypatch):
    monkeypatch.setattr(
        beam_progress._PipelineWatcher, "add_writer_count", lambda *_: None
    )  # As if the workers were elsewhere.
    url = origin.serve("a.tar.gz", archive(3))
    prepare(unpacked_paths(url), beam_runner=Cluster())
    assert all(text.startswith(f"{data_dir}/downloads/") for text in examples(data_dir / DATASET)["train"])
    assert events.finished("generate")[-1].done == 3


@pytest.mark.stacks("estimator")
def test_a_clusters_job_is_cancelled_when_its_metrics_stand_still(prepare_apart, tmp_path):
    with pytest.raises(StallError, match="phase 'generate'"):
        prepare_apart(beamed(lambda _: ["a"]), beam_runner=Cluster(600, tmp_path / "cancelled"), stall_timeout=5)
    assert (tmp_path / "cancelled").exists()


def test_dataflow_cannot_write_to_a_local_folder(prepare, data_dir):
    with pytest.raises(PrepareError, match="cannot write to a local data_dir"):
        prepare(beamed(numbers), beam_options={"runner": "DataflowRunner"})
    assert not files_in(data_dir)


def test_real_builders_are_told_apart(prepare, data_dir):
    found = {name: our_beam.is_used_by(tfds.builder(name, data_dir=data_dir)) for name in ("c4", "wikipedia", "squad")}
    assert found == {"c4": True, "wikipedia": True, "squad": False}
    assert not our_beam.is_used_by(Toy(data_dir=data_dir))


def test_a_named_runner_is_believed_though_the_builder_does_not_mention_beam(prepare, origin):
    url = origin.serve("a.txt", b"a")
    builder = toy(_split_generators=lambda _, manager: {"train": pipeline_of([str(manager.download(url))])})
    assert "/data/downloads/robust_tpu/" in texts_in(prepare(builder, beam_runner=Cluster()))[0]


def test_a_function_that_uses_tfdss_lazy_tensorflow_can_be_sent_to_workers(prepare):
    assert texts_in(prepare(toy(_split_generators=lambda *_: {"train": lazy_pipeline()}))) == ["True"]


@pytest.mark.stacks("estimator")
def test_a_blocked_pipeline_on_local_worker_processes_is_a_stall(prepare_apart):
    with pytest.raises(StallError, match="phase 'generate'"):
        prepare_apart(
            beamed(lambda _: ["block"]), beam_options={"direct_running_mode": "multi_processing"}, stall_timeout=5
        )


@pytest.mark.stacks("estimator")
@pytest.mark.parametrize("make_result", [dataflow_result, portable_result])
def test_a_clusters_uncommitted_counts_are_progress(make_result):
    meter = Meter()
    with beam_progress._PipelineWatcher(meter, remote=True, poll_seconds=0.01).running():
        beam_progress._running[:] = [make_result(itertools.count(1))]
        assert wait_until(lambda: meter.advances > 20, timeout=10)

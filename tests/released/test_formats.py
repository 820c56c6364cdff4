"""What the release stored still opens, and what it wrote for others to read keeps every field.

Commit 857d153 wrote everything in `samples/`. Never write those again: add samples for a new version beside them.
"""

import contextlib
import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

import robust_tpu
from robust_tpu.base.heartbeat import Decoder
from robust_tpu.corpus.bilm.scanner import WordScanner
from robust_tpu.corpus.documents import ReadOptions
from robust_tpu.corpus.index import Corpus
from robust_tpu.data import files
from robust_tpu.supervise.channel import Channel
from robust_tpu.watch.options import Options
from tests.supervise.harness import Job, read_log
from tests.support import processes

SAMPLES = Path(__file__).with_name("samples")


def sample(name):
    """The JSON in a sample: its first line, if it has one record a line."""
    text = (SAMPLES / name).read_text("utf-8").strip()
    return json.loads(text.splitlines()[0] if name.endswith(".jsonl") else text)


def keeps_the_fields(new, old):
    types_agree = all(None in (new[key], old[key]) or isinstance(new[key], (type(old[key]), float)) for key in old)
    return types_agree and new["version"] == old["version"]


@pytest.fixture
def data():
    vocab = robust_tpu.Vocabulary(SAMPLES / "vocab.txt")
    return robust_tpu.ShardedLMDataset(SAMPLES / "corpus/*", vocab, shuffle_on_load=True, epochs=2, seed=5)


def test_the_corpus_order_and_fingerprint(data):
    batches = data.iter_batches(2, 6, start_step=3, fingerprint=(SAMPLES / "fingerprint.json").read_text())
    assert [batch["token_ids"].tolist() for batch in batches] == sample("order.json")[3:]


@pytest.mark.stacks("estimator", "current")
def test_the_tfrecord_export(data):
    batches = data.as_tf_dataset(2, 6, tfrecords=SAMPLES / "export")
    assert [batch["token_ids"].numpy().tolist() for batch in batches] == sample("order.json")


def test_the_index_cache(monkeypatch):
    monkeypatch.setenv("ROBUST_TPU_CACHE", str(SAMPLES / "cache"))
    (index,) = SAMPLES.glob("cache/*/*.index")
    stamp = json.loads(index.read_bytes().splitlines()[1])["stamp"]
    (cached,) = Corpus([files.File("/data/shard.gz", 0, stamp)], WordScanner(ReadOptions(None, "text")), "none").shards
    assert (cached.sentences, cached.read([0])) == (12, [(SAMPLES / "corpus/shard-0").read_bytes()])


def test_the_stall_report():
    old = sample("stall.json")
    report = robust_tpu.StallReport(**{key: value for key, value in old.items() if key != "version"})
    assert json.loads(report.to_json()).items() >= old.items()
    assert "likely cause: waiting for input" in str(report)


def test_the_attempts_log(tmp_path):
    job, old = Job(tmp_path), sample("robust_tpu_attempts.jsonl")
    job.model_dir.mkdir()
    shutil.copy(SAMPLES / "robust_tpu_attempts.jsonl", job.model_dir)
    job.run(job.python("save(3)"))
    first, second = read_log(job.model_dir)
    assert first == old
    assert keeps_the_fields(second, old)


def test_json_progress_and_check_output():
    progress = processes.cli("corpus", SAMPLES / "corpus/*", "--progress", "json").stderr
    assert keeps_the_fields(json.loads(progress.splitlines()[0]), sample("progress.jsonl"))
    check = processes.cli("check", "--tpu-type", "v3-8", "--batch-size", 100, "--json").stdout
    assert json.loads(check) == sample("check.json")


@pytest.mark.stacks("estimator", "current")
def test_prepares_claims(monkeypatch):
    from robust_tpu.prepare import claims
    from robust_tpu.prepare.files import path

    site = claims.Site(path(SAMPLES / "claims"), "1.0.0")
    (owner,) = site.owners()
    old = json.loads(site.claim_file(owner).read_text())
    monkeypatch.setattr(claims, "has_ended", lambda owner: False)
    monkeypatch.setattr(time, "time", lambda: old["time"] + 1)
    assert site.live_claim(owner) == old
    assert claims.complete_for(site.work_folder(owner)) == "/data/toy/1.0.0"


def test_the_supervisor_hears_a_released_child():
    with contextlib.closing(Channel(Options())) as channel:
        assert json.loads((channel.folder / "options.json").read_text()) == sample("channel/options.json")
        (channel.folder / "pipe").write_bytes((SAMPLES / "channel/messages.jsonl").read_bytes())
        beats = channel.read()
    assert [beat.phase for beat in beats] == [None, "startup", "step", None, None]
    assert (beats[-1].step, beats[-1].exit_code, beats[-1].cause) == (7, 75, "worker")


def test_a_released_supervisor_hears_this_child(tmp_path):
    shutil.copy(SAMPLES / "channel/options.json", tmp_path)
    shutil.copy(SAMPLES / "channel/sitecustomize.txt", tmp_path / "sitecustomize.py")
    os.mkfifo(tmp_path / "pipe")
    script = """
import robust_tpu
with robust_tpu.Watchdog() as watchdog:
    watchdog.beat(7)
raise robust_tpu.StallError(robust_tpu.StallReport("step", 2, 1, "worker not answering"))
"""
    with open(tmp_path / "pipe", "r+b", buffering=0) as pipe:
        result = processes.run(sys.executable, "-c", script, env=dict(os.environ, PYTHONPATH=str(tmp_path)))
        new = Decoder().feed(pipe.read(1 << 16))
    old = Decoder().feed((SAMPLES / "channel/messages.jsonl").read_bytes())
    assert result.returncode == 75
    assert {(beat.phase, beat.step) for beat in old} <= {(beat.phase, beat.step) for beat in new}
    assert (new[-1].error, new[-1].exit_code, new[-1].version) == (old[-1].error, 75, 1)

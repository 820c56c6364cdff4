"""The first release's formats: what it stored still opens, and what it wrote for others keeps every field."""

import json
import shutil
import time

import pytest

import robust_tpu
from robust_tpu.data.text.bilm.scanner import WordScanner
from robust_tpu.data.text.documents import ReadOptions
from robust_tpu.data.text.local_corpus import LocalCorpus
from robust_tpu.datafiles import access
from tests.supervise.harness import Job, read_log
from tests.support import processes

from .releases import FIRST, RELEASES, SECOND, lost_fields, without_split

SAMPLES = FIRST.folder


@pytest.fixture
def data():
    vocab = robust_tpu.Vocabulary(SAMPLES / "vocab.txt")
    return robust_tpu.ShardedLMDataset(SAMPLES / "corpus/*", vocab, shuffle_on_load=True, epochs=2, seed=5)


def test_the_corpus_order_and_fingerprint(data):
    batches = data.iter_batches(2, 6, start_step=3, fingerprint=(SAMPLES / "fingerprint.json").read_text())
    assert [batch["token_ids"].tolist() for batch in batches] == FIRST.json("order.json")[3:]


@pytest.mark.stacks("estimator", "current")
def test_the_tfrecord_export(data):
    batches = data.as_tf_dataset(2, 6, tfrecords=SAMPLES / "export")
    assert [batch["token_ids"].numpy().tolist() for batch in batches] == FIRST.json("order.json")


def test_the_index_cache(monkeypatch):
    monkeypatch.setenv("ROBUST_TPU_CACHE", str(SAMPLES / "cache"))
    (index,) = SAMPLES.glob("cache/*/*.index")
    stamp = json.loads(index.read_bytes().splitlines()[1])["stamp"]
    (cached,) = LocalCorpus(
        [access.File("/data/shard.gz", 0, stamp)], WordScanner(ReadOptions(None, "text")), "none"
    ).shards
    assert (cached.sentences, cached.read([0])) == (12, [(SAMPLES / "corpus/shard-0").read_bytes()])


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_the_stall_report(release):
    old = release.json("stall.json")
    report = robust_tpu.StallReport(**{key: value for key, value in old.items() if key != "version"})
    assert json.loads(report.to_json()).items() >= old.items()
    assert f"likely cause: {old['cause']}" in str(report)


@pytest.mark.parametrize("folder", [SAMPLES, SECOND.folder / "single/model"], ids=[str(FIRST), str(SECOND)])
def test_the_attempts_log(folder, tmp_path):
    job, old = Job(tmp_path), read_log(folder)
    job.model_dir.mkdir()
    shutil.copy(folder / "robust_tpu_attempts.jsonl", job.model_dir)
    job.run(job.python("save(3)"))
    *earlier, added = read_log(job.model_dir)
    assert earlier == old
    assert lost_fields(added, without_split(old[-1])) == []


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_json_progress_and_check_output(release):
    progress = processes.cli("corpus", SAMPLES / "corpus/*", "--progress", "json").stderr
    assert lost_fields(json.loads(progress.splitlines()[0]), release.lines("progress.jsonl")[0]) == []
    check = processes.cli("check", "--tpu-type", "v3-8", "--batch-size", 100, "--json").stdout
    assert json.loads(check) == release.json("check.json")


@pytest.mark.stacks("estimator", "current")
def test_prepares_claims(monkeypatch):
    from robust_tpu.prepare import claims
    from robust_tpu.prepare.tfds_paths import path

    site = claims.Site(path(SAMPLES / "claims"), "1.0.0")
    (owner,) = site.owners()
    old = json.loads(site.claim_file(owner).read_text())
    monkeypatch.setattr(claims, "has_ended", lambda owner: False)
    monkeypatch.setattr(time, "time", lambda: old["time"] + 1)
    assert site.live_claim(owner) == old
    assert claims.complete_for(site.work_folder(owner)) == "/data/toy/1.0.0"

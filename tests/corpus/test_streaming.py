"""`cache_limit`, and `robust-tpu corpus --host`."""

import hashlib
import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from robust_tpu import ConfigError, CorpusError, Mixture, StallError, Tokenizer
from robust_tpu.base import storage
from robust_tpu.cli import main
from robust_tpu.data.text import streamed_corpus
from robust_tpu.datafiles import access
from tests.support.bucket import Bucket

from .samples import assert_same_batches, dataset, lanes, stacked, write
from .subword_models import DOCUMENTS, json_lines, saved

pytestmark = pytest.mark.stacks("legacy", "current")
ROWS, LENGTH = 8, 1000
LIMIT = ROWS * streamed_corpus.LEAST_ROW_BYTES


def count_up(text):
    return np.arange(*map(int, text.split()), dtype=np.int32)


COUNTING = Tokenizer(count_up, eos=0, name="counting")


@pytest.fixture
def large(tmp_path):
    """Makes datasets in which each id occurs once. Some documents are longer than a row may read ahead."""
    sizes = [60_000 if number % 500 == 7 else 1 + number * number % 701 for number in range(5000)]
    ends = np.cumsum([1, *sizes]).tolist()
    lines = [f"{start} {end}\n" for start, end in zip(ends, ends[1:])]
    for shard, part in enumerate([lines[:3000], lines[3000:3001], lines[3001:]]):
        write(tmp_path / f"text/{shard}", "".join(part))

    def make(**options):
        return dataset(tmp_path / "text/*", COUNTING, **{"index_dir": tmp_path / "index", **options})

    return make


@pytest.fixture
def reads(monkeypatch):
    """The size of each ranged read."""
    sizes, read_range = [], storage.read_range

    def record(path, start, end):
        sizes.append(end - start)
        return read_range(path, start, end)

    monkeypatch.setattr(storage, "read_range", record)
    return sizes


@pytest.mark.parametrize("options", [{"test": False, "epochs": 2, "segments": True}, {"pad_last_batch": True}])
def test_unless_sentences_are_shuffled_a_limit_changes_no_batch(large, options):
    streamed, whole = large(cache_limit=LIMIT, **options), large(**options)
    batches = streamed.iter_batches(ROWS, LENGTH, fingerprint=whole.fingerprint(ROWS, LENGTH))
    for ours, theirs in zip(batches, whole.iter_batches(ROWS, LENGTH)):
        assert [key for key in theirs if not np.array_equal(ours[key], theirs[key])] == []
    assert [len(ids) for ids, _ in streamed.get_sentence()] == [len(ids) for ids, _ in whole.get_sentence()]


def test_words_are_streamed_from_their_own_files(numbered, tmp_path):
    options = {"shuffle_on_load": False, "bidirectional": True}
    streamed = numbered.dataset(cache_limit=LIMIT, index_dir=tmp_path / "index", **options)
    assert_same_batches(streamed.iter_batches(4, 20), numbered.dataset(**options).iter_batches(4, 20))


def test_the_shuffled_order_has_each_token_once_never_changes_and_resumes_on_any_host(large):
    options = {"test": False, "shuffle_on_load": True, "epochs": 2, "seed": 3}
    data = large(cache_limit=LIMIT, **options)
    whole = list(data.iter_batches(ROWS, LENGTH))
    first = lanes(whole[: len(whole) // 2])
    assert len(np.unique(first)) == np.count_nonzero(first) + 1 > data.num_tokens - ROWS * LENGTH - 5000
    assert hashlib.sha256(lanes(whole).astype("<i4")).hexdigest()[:16] == "2680feb1e7726b25"

    start, fingerprint = len(whole) // 2 - 3, data.fingerprint(ROWS, LENGTH)
    hosts = [large(cache_limit=1e9, host_index=host, host_count=4, **options) for host in range(4)]
    parts = [host.iter_batches(2, LENGTH, start_step=start, fingerprint=fingerprint) for host in hosts]
    assert np.array_equal(lanes(map(stacked, zip(*parts))), lanes(whole[start:]))
    with pytest.raises(CorpusError, match="as with cache_limit"):
        large(**options).iter_batches(ROWS, LENGTH, fingerprint=fingerprint)


def test_a_host_reads_its_share_stays_within_the_limit_and_keeps_nothing(large, reads):
    data = large(cache_limit=2 * streamed_corpus.LEAST_ROW_BYTES, host_index=2, host_count=4)
    share, longest_documents = data.num_tokens, 2 * 60_000 * 4  # An id has four bytes.
    for step, _ in enumerate(data.iter_batches(2, LENGTH), 1):
        assert sum(reads) - step * 2 * LENGTH * 4 <= 4 * streamed_corpus.LEAST_ROW_BYTES + longest_documents
    assert share < sum(reads) < 1.25 * share
    assert not list(Path(os.environ["ROBUST_TPU_CACHE"]).rglob("*.ids"))


def test_a_mixture_streams_its_sources(large):
    def batches(**options):
        sources = [large(test=False, epochs=1, seed=seed, **options) for seed in range(2)]
        return Mixture(sources, [2, 1], steps=30, progress="none").iter_batches(ROWS, LENGTH)

    assert np.array_equal(lanes(batches(cache_limit=LIMIT)), lanes(batches()))


def test_changed_ids_and_changed_text_are_noticed(large, tmp_path):
    data = large(cache_limit=LIMIT)
    largest = max((tmp_path / "index").rglob("*.ids"), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:50_000] + b"\x07" + largest.read_bytes()[50_001:])
    with pytest.raises(CorpusError, match=r"\.ids, which holds the scan of .*text/0, differs at bytes .* Delete"):
        list(data.iter_batches(ROWS, LENGTH))
    write(tmp_path / "text/0", "1 5\n")
    assert large(cache_limit=LIMIT).num_tokens == large(index_dir=None).num_tokens < data.num_tokens


def test_ids_that_are_gone_are_named(large, tmp_path):
    data = large(cache_limit=LIMIT)
    max((tmp_path / "index").rglob("*.ids"), key=os.path.getsize).unlink()
    with pytest.raises(CorpusError, match=r"\.ids, which holds the scan of .*text/0, is gone"):
        list(data.iter_batches(ROWS, LENGTH))


@pytest.mark.stacks("current")
def test_a_request_that_hangs_is_a_stall(large, monkeypatch):
    released = threading.Event()

    def hang(request):
        if request.name.endswith(".ids"):
            released.wait(60)

    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        data = large(cache_limit=LIMIT, index_dir=bucket.url("index"))
        bucket.before = hang
        monkeypatch.setattr(access, "REMOTE_TIMEOUT", 1.0)
        try:
            with pytest.raises(StallError, match=r"reading .*/text/\d or its scan in gs://.*/index"):
                next(data.iter_batches(ROWS, LENGTH))
        finally:
            released.set()


def test_bad_limits_are_refused(large, tmp_path):
    with pytest.raises(ConfigError, match=f"Pass at least {LIMIT}"):
        large(cache_limit=LIMIT - 1).iter_batches(ROWS, LENGTH)
    with pytest.raises(ConfigError, match="Pass index_dir too"):
        large(cache_limit=LIMIT, index_dir=None)
    with pytest.raises(ConfigError, match="cache_limit='1G'"):
        large(cache_limit="1G")
    with pytest.raises(ConfigError, match="Pass a name"):
        dataset(tmp_path / "text/*", Tokenizer(count_up, eos=0), cache_limit=LIMIT, index_dir=tmp_path / "index")


@pytest.mark.stacks("current")
def test_machines_split_the_scan_of_a_bucket_and_a_host_then_reads_no_text(tmp_path, monkeypatch, capsys):
    model = saved("sentencepiece", tmp_path)[0]
    for shard in range(5):
        write(tmp_path / f"data/{shard}.jsonl", json_lines(DOCUMENTS[shard::5]) + json.dumps({"text": None}))
    local = dataset(tmp_path / "data/*", Tokenizer(model), max_bad_documents=5)
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        bucket.objects.update({f"data/{Path(path).name}": Path(path).read_bytes() for path in local.shards})
        command = ["corpus", bucket.url("data/*"), "--tokenizer", str(model), "--index-dir", bucket.url("index")]

        def texts_read():
            names = {one.name for one in bucket.requests if one.operation == "read" and "data/" in one.name}
            bucket.requests.clear()
            return names

        assert main([*command, "--host", "1/2", "--max-bad-documents", "5"]) == 0
        first = texts_read()
        assert "3 files of other hosts" in capsys.readouterr().out
        assert main([*command, "--host", "0/2", "--max-bad-documents", "5"]) == 0
        assert (len(first), len(first | texts_read())) == (2, 5)
        assert f"{local.num_tokens:,} (the ids" in capsys.readouterr().out

        options = {"index_dir": bucket.url("index"), "cache_limit": LIMIT}
        streamed = dataset(bucket.url("data/*"), Tokenizer(model), max_bad_documents=5, **options)
        assert_same_batches(streamed.iter_batches(4, 50), local.iter_batches(4, 50))
        with pytest.raises(CorpusError, match="5 documents are bad"):
            dataset(bucket.url("data/*"), Tokenizer(model), max_bad_documents=4, **options)
        assert not texts_read()


@pytest.mark.parametrize("flags", [["2/2", "--index-dir", "x"], ["one", "--index-dir", "x"], ["0/2"]])
def test_a_bad_host_is_refused(numbered, capsys, flags):
    assert main(["corpus", numbered.pattern, "--host", *flags]) == ConfigError.exit_code
    assert "--host=" in capsys.readouterr().err

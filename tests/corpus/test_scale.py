"""An index that hosts share, the limits of disk and memory, and scanning in processes."""

import gzip
import shutil
import tracemalloc
from types import SimpleNamespace

import psutil
import pytest

from robust_tpu import CorpusError, Tokenizer
from robust_tpu.base.storage import cache_dir
from robust_tpu.data import budget, parallel
from robust_tpu.data.text.bilm import scanner
from tests.support.bucket import Bucket

from .samples import dataset, write

TEXT = b"a b c\n" * 5000


class Counting:
    """A tokenizer that counts its documents."""

    def __init__(self):
        self.calls, self.tokenizer = 0, Tokenizer(self, eos=0, name="bytes")

    def __call__(self, text):
        self.calls += 1
        return list(text.encode())


@pytest.fixture
def on_a_new_host(tmp_path_factory, monkeypatch):
    def read(pattern, index_dir):
        """How many documents were tokenized, and the sum of all ids."""
        monkeypatch.setenv("ROBUST_TPU_CACHE", str(tmp_path_factory.mktemp("host")))
        counting = Counting()
        data = dataset(pattern, counting.tokenizer, index_dir=index_dir)
        return counting.calls, sum(int(batch["next_token_id"].sum()) for batch in data.iter_batches(10, 100))

    return read


def test_an_index_beside_the_data_serves_hosts_that_mount_it_elsewhere(tmp_path, on_a_new_host):
    first, second = write(tmp_path / "first/a", TEXT).parent, tmp_path / "second"
    assert on_a_new_host(first / "**", first / "index") == (5000, 5000 * sum(b"a b c"))
    shutil.copytree(first, second)
    shutil.rmtree(first)
    assert on_a_new_host(second / "**", second / "index") == (0, 5000 * sum(b"a b c"))
    write(second / "a", TEXT.upper())
    assert on_a_new_host(second / "**", second / "index") == (5000, 5000 * sum(b"A B C"))


def test_an_index_in_a_bucket_spares_the_text_and_a_corrupt_one_is_replaced(monkeypatch, on_a_new_host):
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        bucket.objects["data/a"] = TEXT
        place, total = (bucket.url("data/*"), bucket.url("data/index")), 5000 * sum(b"a b c")
        assert on_a_new_host(*place) == (5000, total)
        bucket.requests.clear()
        assert on_a_new_host(*place) == (0, total)
        assert ("read", "data/a") not in [(request.operation, request.name) for request in bucket.requests]
        (ids,) = (name for name in bucket.objects if name.endswith(".ids"))
        bucket.objects[ids] = bucket.objects[ids][::-1]
        assert [on_a_new_host(*place), on_a_new_host(*place)] == [(5000, total), (0, total)]


@pytest.mark.parametrize(("free", "memory", "message"), [(10**6, 10**9, "copy needs"), (10**9, 4000, "of memory")])
def test_a_corpus_that_will_not_fit_is_refused_after_its_first_file(tmp_path, monkeypatch, free, memory, message):
    for number in range(40):
        write(tmp_path / f"data/{number}", TEXT)
    monkeypatch.setattr(budget, "_EVIDENCE_BYTES", len(TEXT))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=memory))
    counting = Counting()
    with pytest.raises(CorpusError, match=f"{message}.*cache_limit"):
        dataset(tmp_path / "data/*", counting.tokenizer)
    assert counting.calls <= 5000


def test_processes_index_words_as_one_thread_does(numbered, tmp_path, monkeypatch):
    expected = numbered.dataset().fingerprint(8, 20)
    monkeypatch.setattr(scanner, "_PROCESS_BYTES", 0)
    monkeypatch.setattr(scanner, "Indexer", None)  # Only the workers can index.
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    assert numbered.dataset(index_dir=tmp_path / "index").fingerprint(8, 20) == expected
    assert not any("parallel import serve" in " ".join(child.cmdline()) for child in psutil.Process().children())


def test_blank_lines_take_no_memory(tmp_path, vocab):
    data = dataset(write(tmp_path / "a.gz", gzip.compress(b"a b\n" + b"\n" * 8_000_000 + b"c\n", 1)), vocab)
    tracemalloc.start()
    try:
        targets = next(data.iter_batches(1, 5))["next_token_id"].tolist()
        assert (targets, tracemalloc.get_traced_memory()[1] < 4_000_000) == ([[3, 4, 1, 5, 1]], True)
    finally:
        tracemalloc.stop()


def test_the_copy_of_a_private_shard_is_private(tmp_path, vocab):
    shard = write(tmp_path / "a.gz", gzip.compress(TEXT))
    shard.chmod(0o600)
    for index_dir in (None, tmp_path / "index"):
        dataset(shard, vocab, index_dir=index_dir)
        assert [copy.stat().st_mode & 0o077 for copy in (index_dir or cache_dir()).glob("*/*.txt")] == [0]

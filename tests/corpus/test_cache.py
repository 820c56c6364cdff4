"""The cached index."""

import contextlib
import gzip
import os
import signal
import sys

import pytest

from robust_tpu import CorpusError
from robust_tpu.base.storage import cache_dir
from robust_tpu.data import cache
from tests.support.processes import python, started

from .samples import dataset, write

READER = """
import sys, robust_tpu
data = robust_tpu.ShardedLMDataset(sys.argv[1], robust_tpu.Vocabulary(sys.argv[2]), test=True)
print(sum(int(batch["next_token_id"].sum()) for batch in data.iter_batches(100, 4)))
"""
KILLED_AT_A_RENAME = """
import os, pathlib, signal
replace, left = pathlib.Path.replace, [{renames}]
def replace_or_die(self, target):
    left[0] -= 1
    if left[0] < 0:
        os.truncate(self, 10)
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)
pathlib.Path.replace = replace_or_die
"""
LINES = 200_000
TOTAL = f"{LINES * (3 + 4 + 5 + 1)}\n"


@pytest.fixture
def packed(tmp_path):
    return write(tmp_path / "shard.gz", gzip.compress(b"a b c\n" * LINES))


@pytest.fixture
def scans(vocab, capsys):
    """Whether opening and reading a corpus scans it."""

    def scans(path):
        assert next(dataset(path, vocab, progress="json").iter_batches(1, 1))["next_token_id"] == 3
        return '"phase": "scanning"' in capsys.readouterr().err

    return scans


def test_a_second_start_does_not_scan(packed, scans):
    assert [scans(packed), scans(packed)] == [True, False]


def test_a_stale_index_is_rebuilt_even_if_size_and_time_are_kept(tmp_path, vocab):
    path = write(tmp_path / "shard", "a b c\n")
    before = path.stat()
    assert dataset(path, vocab).num_tokens == 4
    os.utime(write(tmp_path / "new", "a\nb\nc\n"), ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "new").replace(path)
    assert dataset(path, vocab).num_tokens == 6


def test_an_index_of_another_version_is_not_used(packed, scans, monkeypatch):
    scans(packed)
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    assert scans(packed)


@pytest.mark.parametrize("suffix", ["index", "txt"])
@pytest.mark.parametrize("keep", [0, 40, -1])
def test_a_cut_cache_file_is_rebuilt(packed, scans, suffix, keep):
    scans(packed)
    (path,) = cache_dir().glob(f"*/*.{suffix}")
    path.write_bytes(path.read_bytes()[:keep])
    assert [scans(packed), scans(packed)] == [True, False]


def test_a_damaged_copy_is_caught_and_then_rebuilt(packed, scans):
    scans(packed)
    (copy,) = cache_dir().glob("*/*.txt")
    copy.write_bytes(b"c" + copy.read_bytes()[1:])
    with pytest.raises(CorpusError, match="changed after it was scanned"):
        scans(packed)
    assert scans(packed)


def test_concurrent_writers_all_read_the_right_data(packed, tmp_path, scans):
    with contextlib.ExitStack() as stack:
        command = (sys.executable, "-c", READER, packed, tmp_path / "vocab.txt")
        readers = [stack.enter_context(started(*command)) for _ in range(4)]
        assert [reader.communicate(timeout=120)[0] for reader in readers] == [TOTAL] * 4
    assert not scans(packed)


@pytest.mark.parametrize("renames", [0, 1])
def test_a_killed_writer_does_no_harm_and_is_cleaned_up_after(packed, tmp_path, vocab, renames):
    names = (packed, tmp_path / "vocab.txt")
    assert python("-c", KILLED_AT_A_RENAME.format(renames=renames) + READER, *names).returncode == -signal.SIGKILL
    (leftover,) = cache_dir().glob("*/partial/*")
    os.utime(leftover, (0, 0))
    assert python("-c", READER, *names).stdout == TOTAL
    assert not leftover.exists()


def test_an_unwritable_cache_stops_only_shards_that_need_a_copy(packed, tmp_path, vocab, monkeypatch, caplog):
    monkeypatch.setenv("ROBUST_TPU_CACHE", str(write(tmp_path / "a file", "")))
    assert len(list(dataset(write(tmp_path / "plain", "a b c"), vocab).iter_batches(1, 2))) == 2
    assert "Cannot cache the index" in caplog.text
    with pytest.raises(CorpusError, match="Set ROBUST_TPU_CACHE"):
        dataset(packed, vocab, skip_bad_shards=True)

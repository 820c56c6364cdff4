"""The emulator is faithful enough for the real clients."""

import pytest

from robust_tpu.base import storage
from tests.support.bucket import Bucket
from tests.support.processes import python


def test_gcsfs_writes_lists_reads_and_deletes(monkeypatch):
    large = bytes(range(256)) * 50_000
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        fs, folder = storage.filesystem(bucket.url("d"))
        fs.pipe_file(f"{folder}/a b.txt", b"one\r\n\ntwo\n")
        with fs.open(f"{folder}/sub/large", "wb", block_size=5 * 2**20) as file:
            file.write(large)
        assert dict(bucket.objects) == {"d/a b.txt": b"one\r\n\ntwo\n", "d/sub/large": large}
        assert fs.glob(f"{folder}/*.txt") == [f"{folder}/a b.txt"]
        assert fs.isdir(f"{folder}/sub")
        assert fs.cat_file(f"{folder}/sub/large", start=3, end=6) == b"\3\4\5"
        fs.mv(f"{folder}/a b.txt", f"{folder}/c")
        child = python("-c", f"from robust_tpu.base import storage; print(storage.read_bytes('{bucket.url('d/c')}'))")
        assert child.stdout == "b'one\\r\\n\\ntwo\\n'\n", child.stderr
        fs.rm(folder, recursive=True)
        assert not bucket.objects
        with pytest.raises(FileNotFoundError):
            fs.cat_file(f"{folder}/c")

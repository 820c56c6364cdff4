"""A conditional write, on a disk and in a bucket."""

import concurrent.futures
import time

import pytest

from robust_tpu.base import storage
from tests.support.bucket import Bucket


@pytest.fixture(params=["disk", "bucket"])
def path(request, tmp_path, monkeypatch):
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        yield str(tmp_path / "folder/file") if request.param == "disk" else bucket.url("folder/file")


def test_only_the_content_that_was_read_is_replaced(path):
    assert not storage.replace_if_unchanged(path, b"first", b"other")
    assert storage.replace_if_unchanged(path, None, b"first")
    assert not storage.replace_if_unchanged(path, None, b"other")
    assert not storage.replace_if_unchanged(path, b"older", b"other")
    assert storage.replace_if_unchanged(path, b"first", b"second")
    assert storage.read_bytes(path) == b"second"


def test_of_many_writers_at_most_one_succeeds(path):
    with concurrent.futures.ThreadPoolExecutor(8) as writers:
        contents = [str(number).encode() for number in range(8)]
        results = list(writers.map(lambda new: storage.replace_if_unchanged(path, None, new), contents))
    winners = [content for content, has_won in zip(contents, results) if has_won]
    assert winners == list(filter(None, [storage.read_if_there(path)]))


def test_a_writer_that_froze_after_its_check_does_not_undo_a_later_one(tmp_path, monkeypatch):
    file, read = tmp_path / "file", storage.read_if_there

    def read_and_freeze(path):
        content = read(path)
        monkeypatch.undo()
        assert storage.replace_if_unchanged(file, None, b"later")
        return content

    monkeypatch.setattr(storage, "read_if_there", read_and_freeze)
    assert not storage.replace_if_unchanged(file, None, b"frozen")
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (b"later", [file])


def test_the_emulator_allows_one_write_a_second_to_an_object(monkeypatch):
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        began = time.monotonic()
        for content in (b"first", b"second"):
            storage.write_bytes(bucket.url("file"), content)
        assert (bucket.objects["file"], time.monotonic() - began >= 1) == (b"second", True)

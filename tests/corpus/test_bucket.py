"""gs:// through the real gcsfs, on a loopback emulator."""

import gzip
import threading
from pathlib import Path

import pytest

from robust_tpu import CorpusError, StallError, UnicodeCharsVocabulary, Vocabulary, write_vocabulary
from robust_tpu.datafiles import access
from tests.support.bucket import Bucket, Reply

from .samples import assert_same_batches, dataset


@pytest.fixture
def bucket(monkeypatch):
    with Bucket() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        yield bucket


def test_a_bucket_gives_the_local_batches_and_is_downloaded_once(bucket, numbered):
    local = numbered.dataset()
    for number, path in enumerate(local.shards):
        content = Path(path).read_bytes()
        bucket.objects[f"corpus/{number}"] = gzip.compress(content) if number else content
    bucket.objects.update({"corpus/.hidden": b"\xff", "vocab": (numbered.folder / "vocab.txt").read_bytes()})
    vocab = UnicodeCharsVocabulary(bucket.url("vocab"), 8)
    for cached in (False, True):
        bucket.requests.clear()
        data = dataset(bucket.url("corpus/*"), vocab, test=False, shuffle_on_load=True, epochs=2)
        assert_same_batches(data.iter_batches(8, 20, fingerprint=local.fingerprint(8, 20)), local.iter_batches(8, 20))
        assert any(request.operation == "read" for request in bucket.requests) != cached


class Transcoding(Bucket):
    """Every object has `Content-Encoding: gzip`. Its size and ranges are those of the stored bytes."""

    def _describe(self, name):
        return {**super()._describe(name), "contentEncoding": "gzip"}

    def _read(self, name, call):
        if "gzip" not in call.headers.get("Accept-Encoding", ""):
            return Reply(200, gzip.decompress(self.objects[name]))
        status, body, headers = super()._read(name, call)
        return Reply(status, body, {**headers, "Content-Encoding": "gzip"} if status < 300 else headers)


def test_objects_with_a_content_encoding_are_read_completely(numbered, monkeypatch):
    local = numbered.dataset()
    monkeypatch.setattr(access, "_REMOTE_READ_BYTES", 1000)
    with Transcoding() as bucket:
        bucket.serve_gcsfs(monkeypatch)
        for path in [*map(Path, local.shards), numbered.folder / "vocab.txt"]:
            bucket.objects[path.name] = gzip.compress(path.read_bytes())
        vocab = UnicodeCharsVocabulary(bucket.url("vocab.txt"), 8)
        data = dataset(bucket.url("0*"), vocab, test=False, shuffle_on_load=True, epochs=2)
    assert data.fingerprint(8, 20) == local.fingerprint(8, 20)


def test_a_replaced_object_is_scanned_again(bucket, vocab):
    for content, tokens in ((b"a b c", 4), (b"a\nb\nc", 6)):
        bucket.objects["shard"] = content
        assert dataset(bucket.url("shard"), vocab).num_tokens == tokens


def test_missing_objects_are_named(bucket, vocab):
    with pytest.raises(CorpusError, match="No files match gs://"):
        dataset(bucket.url("corpus/*"), vocab)
    with pytest.raises(CorpusError, match=r"gs://.*/vocab: no such file"):
        Vocabulary(bucket.url("vocab"))


def test_a_shard_that_one_host_cannot_fetch_is_never_skipped(bucket, vocab):
    bucket.objects.update({"d/0": b"a b", "d/1": gzip.compress(b"c")})
    bucket.before = lambda request: 403 if (request.operation, request.name) == ("read", "d/1") else None
    with pytest.raises(CorpusError, match="d/1: cannot be read"):
        dataset(bucket.url("d/*"), vocab, skip_bad_shards=True)


def test_a_silent_bucket_ends_in_an_error(bucket, vocab, monkeypatch):
    released = threading.Event()

    def hang(request):
        if request.operation == "read":
            released.wait(60)

    bucket.objects["shard"] = b"a b"
    dataset(bucket.url("shard"), vocab, encoding="ascii")  # The first use of gcsfs is slow.
    bucket.before = hang
    monkeypatch.setattr(access, "REMOTE_TIMEOUT", 1.0)
    try:
        with pytest.raises(StallError, match=r"reading gs://.*/shard"):
            dataset(bucket.url("shard"), vocab)
    finally:
        released.set()


def test_a_vocabulary_is_written_to_a_bucket(bucket):
    bucket.objects["shard"] = b"b a b"
    write_vocabulary(bucket.url("shard"), bucket.url("vocab"), progress="none")
    assert bucket.objects["vocab"] == b"<S>\n</S>\n<UNK>\nb\na\n"

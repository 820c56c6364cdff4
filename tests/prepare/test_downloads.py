"""Each download fault, against a real server."""

import gzip
import io
import itertools
import re
import zipfile

import pytest
import tensorflow_datasets as tfds

from robust_tpu import PrepareError
from tests.support.loopback import free_port

from .builders import DATASET, archive, examples, leftovers, toy, unpacking, url_infos
from .origin import body, cut, hang, status

pytestmark = pytest.mark.stacks("estimator", "current")

TAR = archive()
PAGE = b"\n<!DOCTYPE html><html><body>Please sign in</body></html>"
with_and_without_checksum = pytest.mark.parametrize("expected", [TAR, None], ids=["checksum", "no checksum"])


def size(builder):
    return builder.info.splits["train"].num_examples


@pytest.mark.parametrize("code", [429, 500, 503])
def test_a_passing_status_is_retried_visibly(prepare, origin, events, code):
    url = origin.serve("a.tar.gz", TAR, [status(code)] * 2)
    assert size(prepare(unpacking(url, TAR))) == 20
    assert f"HTTP {code}" in events.notes()
    assert "retry 2 of 5" in events.notes()


def test_retries_are_bounded(prepare, origin, data_dir):
    url = origin.serve("a.tar.gz", TAR, itertools.repeat(status(500)))
    with pytest.raises(PrepareError, match="failed 3 times: HTTP 500"):
        prepare(unpacking(url, TAR), retries=2)
    assert len(origin.requests) == 3
    assert not leftovers(data_dir)


def test_retry_after_is_honoured_and_is_no_stall(prepare, origin, events):
    prepare(unpacking(origin.serve("a.tar.gz", TAR, [status(429, Retry_After=3)]), TAR), stall_timeout=2.5)
    assert "retry 1 of 5 in 3.0 s" in events.notes()


def test_a_refused_connection_is_named(prepare):
    with pytest.raises(PrepareError, match=r"failed 2 times: no connection .*refused"):
        prepare(unpacking(f"http://127.0.0.1:{free_port()}/a.tar.gz"), retries=1)


@with_and_without_checksum
def test_cut_transfers_resume_for_as_long_as_they_gain(prepare, origin, events, expected):
    prepare(unpacking(origin.serve("a.tar.gz", TAR, [cut(300)] * 3), expected), retries=1)
    assert [part for _, part in origin.requests] == [None, "bytes=300-", "bytes=600-", "bytes=900-"]
    assert f"truncated at 300 of {len(TAR):,} bytes" in events.notes()


def test_a_server_without_ranges_is_asked_from_the_start(prepare, origin):
    assert size(prepare(unpacking(origin.serve("a.tar.gz", TAR, [cut(300)], ranges=False), TAR))) == 20


def test_a_server_that_always_cuts_is_given_up(prepare, origin):
    url = origin.serve("a.tar.gz", TAR, itertools.repeat(cut(300)), ranges=False)
    with pytest.raises(PrepareError, match="failed 6 times: truncated at 300") as failure:
        prepare(unpacking(url, TAR))
    assert failure.value.exit_code == 75


@pytest.mark.parametrize(("code", "exit_code"), [(503, 75), (404, 65)])
def test_only_a_permanent_fault_is_bad_data_also_from_the_build_process(prepare_apart, origin, code, exit_code):
    with pytest.raises(PrepareError, match=f"HTTP {code}") as failure:
        prepare_apart(unpacking(origin.serve("a.tar.gz", TAR, itertools.repeat(status(code)))), retries=0)
    assert failure.value.exit_code == exit_code


def test_a_silent_connection_is_dropped_and_resumed(prepare, origin, events, monkeypatch):
    monkeypatch.setattr("robust_tpu.prepare.build.download._SHORTEST_TIMEOUT", 0.1)
    prepare(unpacking(origin.serve("a.tar.gz", TAR, [hang(300)]), TAR), stall_timeout=4)
    assert "stopped answering" in events.notes()
    assert origin.requests[-1] == ("a.tar.gz", "bytes=300-")


def test_the_next_run_resumes_and_keeps_finished_files(prepare, origin):
    urls = [origin.serve("a.tar.gz", TAR), origin.serve("b.tar.gz", TAR, [cut(300)])]
    builder = toy(lambda manager: [manager.download(url).name for url in urls])
    with pytest.raises(PrepareError, match="truncated"):
        prepare(builder, retries=0)
    prepare(builder)
    assert origin.requests == [("a.tar.gz", None), ("b.tar.gz", None), ("b.tar.gz", "bytes=300-")]


def test_parts_of_two_versions_are_never_joined(prepare, origin, data_dir):
    url = origin.serve("a.txt", b"old old old", [cut(4)])
    with pytest.raises(PrepareError):
        prepare(unpacking(url), retries=0)
    origin.serve("a.txt", b"new new new")
    prepare(unpacking(url))
    assert examples(data_dir / DATASET) == {"train": ["new new new"]}


def test_a_changed_file_is_not_retried_and_a_short_one_is(prepare, origin):
    builder = unpacking(origin.serve("a.txt", b"AAAB"), b"AAAA")
    with pytest.raises(PrepareError, match="has changed upstream: expected 4 bytes with SHA-256 63c1dd95"):
        prepare(builder)
    assert len(origin.requests) == 1
    origin.serve("a.txt", b"AA")
    with pytest.raises(PrepareError, match="failed 3 times: truncated at 2 of 4 bytes"):
        prepare(builder, retries=2)
    origin.serve("a.txt", b"AAAA", [body(b"AA")])
    assert size(prepare(builder)) == 1


@pytest.mark.parametrize(
    ("name", "wrong", "expected", "message"),
    [
        ("a.tar.gz", PAGE, TAR, "is a web page"),
        ("a.tar.gz", PAGE, None, "is a web page"),
        ("a.tar.gz", TAR[:-400], None, "is truncated or corrupt"),
        ("a.tar.gz", b"", None, "is truncated or corrupt"),
    ],
    ids=["page", "page, no checksum", "cut, no checksum", "empty, no checksum"],
)
def test_a_wrong_file_is_named_and_does_not_poison_the_cache(prepare, origin, name, wrong, expected, message):
    builder = unpacking(origin.serve(name, TAR, [body(wrong)]), expected)
    with pytest.raises(PrepareError, match=message):
        prepare(builder)
    assert size(prepare(builder)) == 20


@pytest.mark.parametrize(
    ("wrong", "message"), [(PAGE, "is a web page"), (TAR[:-400], "may be truncated")], ids=["a", "b"]
)
def test_an_unchecked_file_that_breaks_the_builder_is_fetched_again(prepare, origin, wrong, message):
    url = origin.serve("get?id=7", TAR, [body(wrong)])

    def texts(manager):
        return [
            name for name, _ in tfds.download.iter_archive(manager.download(url), tfds.download.ExtractMethod.TAR_GZ)
        ]

    with pytest.raises(PrepareError, match=f"{message}. It was removed from the cache"):
        prepare(toy(texts))
    assert size(prepare(toy(texts))) == 20


def test_an_archive_that_lacks_files_is_fetched_and_unpacked_again(prepare, origin):
    url = origin.serve("a.tar.gz", TAR, [body(archive(3))])
    builder = toy(lambda manager: [(manager.download_and_extract(url) / "019.txt").read_text()])
    with pytest.raises(PrepareError, match=r"(?s)FileNotFoundError.*removed from the cache"):
        prepare(builder)
    assert size(prepare(builder)) == 1


def test_a_builder_may_want_a_web_page(prepare, origin):
    assert size(prepare(unpacking(origin.serve("index.html", PAGE)))) == 1


def test_content_encoding_is_undone_as_by_stock(prepare, origin):
    url = origin.serve("a.txt", b"", [body(gzip.compress(b"text " * 100), Content_Encoding="gzip")])
    assert size(prepare(unpacking(url, b"text " * 100))) == 1


def test_the_servers_file_name_decides_how_to_unpack(prepare, origin):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as zipped:
        for name in ("a.txt", "b.txt", "../outside.txt"):
            zipped.writestr(name, name)
    answer = body(content.getvalue(), Content_Disposition='attachment; filename="a.zip"')
    assert size(prepare(unpacking(origin.serve("get", b"", [answer])))) == 2


def test_google_drive_is_opened_by_tfds_and_retried_by_us(prepare, origin, monkeypatch):
    monkeypatch.setattr("tensorflow_datasets.core.download.downloader._DRIVE_URL", re.compile("http://127"))
    answers = [body(TAR[:300], Content_Length=len(TAR), Content_Disposition="filename=a.tar.gz")]
    answers.append(body(TAR, Content_Disposition="filename=a.tar.gz"))
    origin.serve("uc?id=7&confirm=t", b"", answers)  # As TFDS 4.9.7 asks.
    assert size(prepare(unpacking(origin.serve("uc?id=7", b"", answers)))) == 20
    assert len(origin.requests) == 2


def test_a_gzip_is_unpacked_to_one_file(prepare, origin, data_dir):
    prepare(unpacking(origin.serve("a.txt.gz", gzip.compress(b"text"))))
    assert examples(data_dir / DATASET) == {"train": ["text"]}


@with_and_without_checksum
def test_a_dead_url_says_where_to_put_the_file(prepare, origin, data_dir, expected):
    builder, place = unpacking(origin.url("a.tar.gz"), expected), data_dir / "downloads/manual/a.tar.gz"
    with pytest.raises(PrepareError, match=rf"(?s)is gone \(HTTP 404.*put it at {place} "):
        prepare(builder)
    assert len(origin.requests) == 1
    place.parent.mkdir(parents=True)
    place.write_bytes(TAR)
    assert size(prepare(builder)) == 20
    assert place.read_bytes() == TAR


def test_a_wrong_manual_file_is_named_and_kept(prepare, origin, tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(TAR[:-1])
    with pytest.raises(PrepareError, match=f"{tmp_path}.* is not the one that the builder expects"):
        prepare(unpacking(origin.url("a.tar.gz"), TAR), manual_dir=tmp_path)
    assert (tmp_path / "a.tar.gz").exists()


def test_one_manual_file_cannot_stand_for_two_urls(prepare, origin, tmp_path):
    (tmp_path / "a.txt").write_text("mine")
    with pytest.raises(PrepareError, match="cannot stand for both"):
        prepare(
            toy(lambda manager: manager.download([origin.url("x/a.txt"), origin.url("y/a.txt")])), manual_dir=tmp_path
        )


def test_a_manual_dataset_gives_its_instructions(prepare, data_dir):
    builder = toy(lambda manager: manager.manual_dir.iterdir(), MANUAL_DOWNLOAD_INSTRUCTIONS="Ask for\n  texts.zip.")
    with pytest.raises(PrepareError, match=f"manual download, into {data_dir}/downloads/manual: Ask for texts.zip"):
        prepare(builder)


def test_a_builder_may_skip_a_dead_url(prepare, origin):
    def texts(manager):
        try:
            return [manager.download(origin.url("gone.txt"))]
        except tfds.download.DownloadError:
            return ["skipped"]

    assert size(prepare(toy(texts))) == 1


def test_offline_uses_the_cache_and_never_the_server(prepare, origin, tmp_path):
    builder = unpacking(origin.serve("a.tar.gz", TAR), TAR)
    with pytest.raises(PrepareError, match="offline=True forbids"):
        prepare(builder, offline=True)
    assert not origin.requests
    prepare(builder)
    assert size(prepare(builder, offline=True, data_dir=tmp_path / "other")) == 20
    assert len(origin.requests) == 1


def test_what_stock_tfds_has_downloaded_is_not_fetched_again(prepare, origin, data_dir):
    url = origin.serve("a.tar.gz", TAR)
    unpacking(url, TAR)(data_dir=data_dir).download_and_prepare()
    assert size(prepare(unpacking(url, TAR, VERSION=tfds.core.Version("2.0.0")))) == 20
    assert len(origin.requests) == 1


def test_many_downloads_make_few_reports(prepare, origin, events):
    urls = [origin.serve(f"{number}.txt", b"text") for number in range(60)]
    infos = {url: info for url in urls for url, info in url_infos(url, b"text").items()}
    assert size(prepare(toy(lambda manager: map(manager.download, urls), url_infos=infos))) == 60
    assert len(events) < 60

"""Files as people have them."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import shutil
import tarfile
import zipfile

import pytest

from robust_tpu import ConfigError, CorpusError, Vocabulary
from robust_tpu.data.text.text_file import MAX_LINE_BYTES
from tests.support.processes import python

from .samples import SPECIAL, assert_same_batches, dataset, vocabulary, write

TEXT = "".join(f"a café {'€ ' * (number % 7)}b{number % 11}\n" for number in range(700))
ENTRIES = "<S>\n</S>\n<UNK>\na\ncafé\n€\n"


def in_two_streams(pack, padding=b""):
    return lambda text: pack(text.encode()[:20]) + padding + pack(text.encode()[20:]) + padding


FORMS = {
    "gzip": (lambda text: gzip.compress(text.encode()), None),
    "bz2": (lambda text: bz2.compress(text.encode()), None),
    "xz": (lambda text: lzma.compress(text.encode()), None),
    "gzip streams": (in_two_streams(gzip.compress), None),
    "bz2 streams": (in_two_streams(bz2.compress), None),
    "padded xz streams": (in_two_streams(lzma.compress, bytes(4)), None),
    "utf-8 mark": (lambda text: text.encode("utf-8-sig"), None),
    "mark over a named encoding": (lambda text: text.encode("utf-8-sig"), "cp1252"),
    "utf-16": (lambda text: text.encode("utf-16"), None),
    "utf-16-be": (lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"), None),
    "utf-16 with no mark": (lambda text: text.encode("utf-16-le"), "utf-16-le"),
    "utf-32": (lambda text: text.encode("utf-32"), None),
    "cp1252": (lambda text: text.encode("cp1252"), "cp1252"),
    "crlf": (lambda text: text.replace("\n", "\r\n"), None),
    "cr": (lambda text: text.replace("\n", "\r"), None),
    "no last line end": (lambda text: text[:-1], None),
    "padded lines": (lambda text: "".join(f"\t{line}\u00a0\n" for line in text.splitlines()), None),
    "packed notepad file": (lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16")), None),
}


def shuffled(path, vocab, **options):
    return dataset(path, vocab, shuffle_on_load=True, **options).iter_batches(4, 50)


@pytest.mark.parametrize("form", FORMS)
def test_a_shard_in_any_form_gives_the_clean_files_batches(tmp_path, vocab, form):
    save, encoding = FORMS[form]
    path, clean = write(tmp_path / "saved", save(TEXT)), write(tmp_path / "clean", TEXT)
    for _ in ("scanned", "cached"):
        assert_same_batches(shuffled(path, vocab, encoding=encoding), shuffled(clean, vocab))


@pytest.mark.parametrize("form", FORMS)
def test_a_vocabulary_in_any_form_keeps_its_ids(tmp_path, form):
    save, encoding = FORMS[form]
    vocab = Vocabulary(write(tmp_path / "vocab", save(ENTRIES)), encoding=encoding)
    assert [vocab.id_to_word(number) for number in range(vocab.size)] == ENTRIES.split()


@pytest.mark.parametrize("shift", range(5))
@pytest.mark.parametrize("pack", [bytes, lzma.compress])
def test_characters_and_line_ends_may_straddle_chunks(tmp_path, shift, pack):
    path = write(tmp_path / "file", pack((" " * shift + "€\r\n" * 120_000 + "<S>\r\n</S>\r\n<UNK>").encode()))
    vocab = Vocabulary(path)
    assert vocab.size == 120_003
    targets = next(dataset(path, vocab).iter_batches(1, 240_000))["next_token_id"]
    assert targets.reshape(-1, 2).tolist() == [[119_999, vocab.eos]] * 120_000


def test_blank_lines_are_skipped(tmp_path, vocab):
    airy = write(tmp_path / "airy", "\n" + TEXT.replace("\n", "\n \u3000\n\n"))
    assert_same_batches(shuffled(airy, vocab), shuffled(write(tmp_path / "clean", TEXT), vocab))


def test_globs_lists_and_paths_give_each_file_once_and_sorted(tmp_path, vocab, monkeypatch):
    paths = [str(write(tmp_path / "d" / name, "a")) for name in ("B", "a [1]", "sub/c", "é")]
    write(tmp_path / "d/.DS_Store", bytes(100))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for pattern in ("d/**", "~/d/**/*", f"file://{tmp_path}/d/**", paths[::-1], (tmp_path / "d/*", "d/sub/c", "d/B")):
        assert dataset(pattern, vocab).shards == paths


def test_the_locale_does_not_matter(tmp_path, vocab):
    write(tmp_path / "d/é", "café €")
    script = """
import sys, robust_tpu
data = robust_tpu.ShardedLMDataset(sys.argv[1], robust_tpu.Vocabulary(sys.argv[2]), test=True)
print(next(data.get_sentence())[0])
"""
    env = dict(os.environ, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    result = python("-c", script, tmp_path / "d/*", tmp_path / "vocab.txt", env=env)
    assert result.stdout == "[0 6 7 1]\n", result.stderr


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("d/trian*", r"No files match .*trian\*.*holds train-0"),
        ("d", r"It is a folder: pass .*d/\*"),
        ("pipe", "regular"),
        ("d/*'", "The quotes are part of the pattern"),
        ("d/* ", "white space"),
        ("d/*,/e/*", "pass a list"),
    ],
)
def test_a_pattern_with_no_file_is_refused_even_beside_a_good_one(tmp_path, vocab, pattern, message):
    good = write(tmp_path / "d/train-0", "a")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CorpusError, match=message):
        dataset([good, tmp_path / pattern], vocab)


@pytest.mark.parametrize("pattern", [None, "", [], [3], b"d/*"])
def test_what_is_no_pattern_is_refused(vocab, pattern):
    with pytest.raises(ConfigError, match="filepattern="):
        dataset(pattern, vocab)


def test_empty_shards_are_warned_of_and_all_empty_is_an_error(tmp_path, vocab, caplog):
    for name, content in {"0": "a b", "e1": "", "e2": "\n \n", "e3": gzip.compress(b""), "e4": codecs.BOM_UTF8}.items():
        write(tmp_path / "d" / name, content)
    assert dataset(tmp_path / "d/*", vocab).shards == [str(tmp_path / "d/0")]
    assert all(f"d/e{number}" in caplog.text for number in range(1, 5))
    with pytest.raises(CorpusError, match="Every shard is empty"):
        dataset(tmp_path / "d/e*", vocab)


def zipped():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("a.txt", TEXT)
    return content.getvalue()


def with_damaged_second_stream(pack):
    return pack(b"a b\n") + b"?" + pack(b"c\n")[1:]


DAMAGED = r"line \d+: the archive is truncated or corrupt.*Copy it again"
FAULTS = {
    "latin-1": (b"a\nb\ncaf\xe9 a\n", r"line 3: cannot decode b'\\xe9' as utf-8.*encoding"),
    "far in": (b"a b\r\n" * 200_000 + b"\xff", "line 200001: cannot decode"),
    "cut character": ("a\r€".encode()[:-1], "line 2: cannot decode"),
    "cut utf-16": ("a\nb\nc".encode("utf-16")[:-1], "line 3: cannot decode .* as utf-16-le"),
    "unmarked utf-16": (TEXT.encode("utf-16-le"), "line 1: many NUL bytes.*utf-16-le"),
    "long line": (b"a\n" + b"b" * (MAX_LINE_BYTES + 1) + b"\n", "line 2: longer than the limit of 1,048,576 bytes"),
    "cut gzip": (gzip.compress(TEXT.encode())[:-3], DAMAGED),
    "cut bz2": (bz2.compress(TEXT.encode())[:-3], DAMAGED),
    "cut xz": (lzma.compress(TEXT.encode())[:-3], DAMAGED),
    "second gzip stream": (with_damaged_second_stream(gzip.compress), DAMAGED),
    "second bz2 stream": (with_damaged_second_stream(bz2.compress), DAMAGED),
    "second xz stream": (with_damaged_second_stream(lzma.compress), DAMAGED),
    "zip": (zipped(), "line 1: a zip archive. Unpack it"),
    "tar.gz": (gzip.compress(tarfile.TarInfo("a.txt").tobuf() + bytes(1024)), "line 1: a tar archive"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_named_with_its_line_or_skipped_on_request(tmp_path, vocab, caplog, fault):
    content, message = FAULTS[fault]
    bad, good = write(tmp_path / "d/bad", content), write(tmp_path / "d/good", "a b c")
    with pytest.raises(CorpusError, match=f"(?s)d/bad, {message}.*skip_bad_shards"):
        dataset(tmp_path / "d/*", vocab)
    assert dataset(tmp_path / "d/*", vocab, skip_bad_shards=True).shards == [str(good)]
    assert f"Skipping a bad shard: {bad}" in caplog.text
    with pytest.raises(CorpusError, match=message):
        dataset(bad, vocab, skip_bad_shards=True)
    with pytest.raises(CorpusError, match=f"d/bad, {message}"):
        Vocabulary(bad)


def test_a_line_at_the_limit_is_read(tmp_path, vocab):
    path = write(tmp_path / "shard", b"a\r\n" + b"b " * (MAX_LINE_BYTES // 2) + b"\r\nc")
    assert dataset(path, vocab).num_tokens == MAX_LINE_BYTES // 2 + 5


def test_hosts_skip_alike_whatever_their_caches_hold(numbered, monkeypatch, tmp_path):
    expected = list(numbered.dataset().iter_batches(8, 20))
    write(tmp_path / "shards/001-bad", b"w3 w4\n\xff")
    for host in range(2):
        data = numbered.dataset(skip_bad_shards=True, host_index=host, host_count=2)
        rows = [{key: array[4 * host : 4 * host + 4] for key, array in batch.items()} for batch in expected]
        assert_same_batches(data.iter_batches(4, 20), rows)
        monkeypatch.setenv("ROBUST_TPU_CACHE", str(tmp_path / "cold"))


@pytest.mark.parametrize(
    "content", ["a c c\n" * 9, "a b c\n" * 8, "a b c\n" * 10, None], ids=["edited", "cut", "grown", "gone"]
)
def test_a_shard_that_changes_during_training_is_caught(tmp_path, vocab, content):
    path = write(tmp_path / "shard", "a b c\n" * 9)
    batches = dataset(path, vocab, epochs=2).iter_batches(1, 36)
    next(batches)
    write(path, content) if content else path.unlink()
    with pytest.raises(CorpusError, match="shard changed after it was scanned"):
        next(batches)


def test_a_packed_shard_that_changes_is_read_as_scanned_and_stops_a_resume(tmp_path, vocab):
    path = write(tmp_path / "shard", gzip.compress(b"a b c"))
    data = dataset(path, vocab)
    write(path, gzip.compress(b"c b a"))
    assert next(data.iter_batches(1, 3))["next_token_id"].tolist() == [[3, 4, 5]]
    with pytest.raises(CorpusError, match="The data differs"):
        dataset(path, vocab).iter_batches(1, 3, fingerprint=data.fingerprint(1, 3))


def test_a_lost_cache_file_is_transient(tmp_path, vocab):
    path = write(tmp_path / "shard", gzip.compress(b"a b c"))
    data = dataset(path, vocab)
    shutil.rmtree(os.environ["ROBUST_TPU_CACHE"])
    with pytest.raises(CorpusError, match="cached copy") as failure:
        next(data.iter_batches(1, 3))
    assert failure.value.exit_code == 75
    assert next(dataset(path, vocab).iter_batches(1, 3))["next_token_id"].tolist() == [[3, 4, 5]]


@pytest.mark.parametrize(
    ("error", "exit_code"), [(ConnectionResetError, 75), (TimeoutError, 75), (PermissionError, 65)]
)
def test_a_store_that_drops_the_connection_is_no_bad_data(vocab, monkeypatch, error, exit_code):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.glob", fail)
    with pytest.raises(CorpusError, match="cannot be read") as failure:
        dataset("memory://corpus/*", vocab)
    assert failure.value.exit_code == exit_code


def test_held_out_files_are_flagged_or_left_out(tmp_path, vocab, caplog):
    train, valid = write(tmp_path / "d/train.txt", "a b"), write(tmp_path / "d/valid.txt", "c")
    dataset(tmp_path / "d/*", vocab, test=False, epochs=2)
    assert f"not training text: {valid}" in caplog.text
    assert dataset(tmp_path / "d/*", vocab, test=False, epochs=2, held_out=tmp_path / "d/v*").shards == [str(train)]
    with pytest.raises(ConfigError, match="matches every file"):
        dataset(train, vocab, held_out=tmp_path / "d/*")


def test_text_that_is_not_split_into_words_is_warned_of(tmp_path, caplog):
    sentence = "日本語の文には空白がありません" * 2
    dataset(write(tmp_path / "a", f"{sentence}\n" * 3), vocabulary(tmp_path, [sentence], 50))
    assert "does not seem to be split into words" in caplog.text


def test_mostly_unknown_words_are_warned_of(tmp_path, vocab, caplog):
    dataset(write(tmp_path / "fine", "a b c X"), vocab)
    assert not caplog.text
    dataset(write(tmp_path / "capitals", "A B C a"), vocab)
    assert "75% of the words are not in the vocabulary" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no line holds <S> or </S> or <UNK>"),
        ("<s>\n</s>\n<UNK>\na\n", "no line holds <S> or </S>.*capitals"),
        ("<S>\n</S>\n<UNK>\na 12\nb\t7\n", "line 4: 'a 12' is more than one word.*no counts"),
    ],
)
def test_a_malformed_vocabulary_is_refused(tmp_path, content, message):
    path = write(tmp_path / "vocab", content)
    with pytest.raises(CorpusError, match=f"vocab.*{message}"):
        Vocabulary(path)
    unchecked = Vocabulary(path, validate_file=False)
    with pytest.raises(CorpusError, match=message):
        dataset(write(tmp_path / "shard", "a"), unchecked)


def test_useless_entries_are_warned_of_and_keep_their_ids(tmp_path, caplog):
    vocab = vocabulary(tmp_path, ["a", "!!!MAXTERMID", "", "b 12", "a", "c"])
    assert vocab.encode("a b c").tolist() == [0, 6, 2, 7, 1]
    for warning in ("line 4: 'a' comes again", "line 6: '' is blank", "line 7: 'b 12' is more than one word"):
        assert warning in caplog.text


def test_a_missing_vocabulary_and_a_name_in_its_place_are_refused(tmp_path):
    with pytest.raises(CorpusError, match="nowhere: no such file"):
        Vocabulary(tmp_path / "nowhere")
    with pytest.raises(ConfigError, match="must be a vocabulary object"):
        dataset(write(tmp_path / "shard", " ".join(SPECIAL)), "vocab.txt")

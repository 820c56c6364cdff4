"""What could silently lose or spoil text: gaps, copies, other formats and bad documents."""

import gzip
import io
import re

import pyarrow
import pyarrow.parquet
import pytest

from robust_tpu import CorpusError, Tokenizer
from robust_tpu.cli import main

from .samples import assert_same_batches, dataset, write

pytestmark = pytest.mark.stacks("legacy", "current")
BYTES = Tokenizer(lambda text: list(text.encode()), eos=256, name="bytes")


def texts(pattern, **options):
    return [bytes(ids[:-1].tolist()).decode() for ids, _ in dataset(pattern, BYTES, **options).get_sentence()]


def parquet(columns, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, **options)
    return file.getvalue()


def arrow(new_writer):
    table, file = pyarrow.table({"text": ["a b"]}), io.BytesIO()
    with new_writer(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def test_gaps_copies_and_strays_are_named_and_markers_are_ignored(tmp_path, caplog):
    for number, text in [(0, "a"), (1, "b"), (3, "a")]:
        write(tmp_path / f"c4.{number:05}-of-00005.json", f'{{"text": "{text}"}}')
    write(tmp_path / "_SUCCESS", "")
    write(tmp_path / "README.md", "About")
    assert texts(tmp_path / "*") == ["About", "a", "b", "a"]
    assert "2 of the 5 shards are missing: 00002, 00004" in caplog.text
    assert re.search(r"00000-of-00005.json.* has the same content as \S+00003-of-00005.json", caplog.text)
    assert re.search(r"do not look like data: \S+README.md", caplog.text)
    assert "_SUCCESS" not in caplog.text


@pytest.mark.parametrize("numbers", [range(3), range(1, 4)])
def test_shards_that_a_pattern_leaves_out_are_no_gap(tmp_path, caplog, numbers):
    for number in numbers:
        write(tmp_path / f"train-{number:05}-of-00003.txt", f"text {number}")
    assert texts(tmp_path / "*00001-of*") == ["text 1"]
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,text\n1,a\n", "a CSV or TSV file"),
        ("a.wet.gz", gzip.compress(b"WARC/1.0\r\nWARC-Type: warcinfo\r\n"), "a WARC file"),
        ("a.arrow", arrow(pyarrow.ipc.new_file), "an Arrow file"),
        ("data-00000-of-00001.arrow", arrow(pyarrow.ipc.new_stream), "an Arrow file"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ("a.jsonl.zst", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_is_not_read_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(CorpusError, match=message):
        texts(write(tmp_path / name, content), max_bad_documents=100)


@pytest.mark.stacks("current")
def test_an_array_record_file_is_refused_by_name(tmp_path):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(tmp_path / "data"))
    writer.write(b"text")
    writer.close()
    with pytest.raises(CorpusError, match="an ArrayRecord"):
        texts(tmp_path / "data")


@pytest.mark.stacks("current")
def test_parquets_page_checksums_are_verified(tmp_path):
    content = parquet({"text": ["some words"]}, compression="none", write_page_checksum=True, write_statistics=False)
    with pytest.raises(CorpusError, match="checksum"):
        texts(write(tmp_path / "a.parquet", content.replace(b"words", b"wards")))


def test_a_dotted_path_and_a_binary_column_give_the_text(tmp_path):
    write(tmp_path / "a.jsonl", '{"meta": {"body": "one"}}\n{"meta.body": "two"}')
    write(tmp_path / "b.parquet", parquet({"meta": [{"id": 1, "body": "thrée".encode()}]}))
    assert texts(tmp_path / "*", text_field="meta.body") == ["one", "two", "thrée"]
    assert texts(write(tmp_path / "c.jsonl", '{"turns": ["q", "a"]}'), text_field="turns.1") == ["a"]


@pytest.fixture
def spoiled(tmp_path):
    write(tmp_path / "bad/a.jsonl", b'{"text": "a"}\n{"text": null}\n{"text": "\\ud83d"}\n{"te\n{"text": "b"}\n')
    write(tmp_path / "bad/b.parquet", parquet({"text": [None, b"\xff", b"c"]}))
    write(tmp_path / "bad/c.txt", b"a\n\xff\nb c\n")
    return tmp_path / "bad/*"


@pytest.mark.parametrize("unit", ["words", "subwords"])
def test_bad_documents_are_skipped_up_to_the_limit_and_each_is_reported(spoiled, tmp_path, vocab, caplog, unit):
    vocab = vocab if unit == "words" else BYTES
    for name, content in [("a", "a\nb"), ("b", "c"), ("c", "a\nb c")]:
        write(tmp_path / "clean" / name, content)
    clean = dataset(tmp_path / "clean/*", vocab)
    for _ in ("scanned", "cached"):
        caplog.clear()
        assert_same_batches(dataset(spoiled, vocab, max_bad_documents=6).iter_batches(1, 1), clean.iter_batches(1, 1))
        places = re.findall(r"Skipping a bad document: \S+/(\w)\.\w+, (?:line|row) (\d)", caplog.text)
        assert ["".join(place) for place in places] == ["a2", "a3", "a4", "b1", "b2", "c2"]
    with pytest.raises(CorpusError, match="6 documents are bad, which is more than max_bad_documents=5"):
        dataset(spoiled, vocab, max_bad_documents=5)
    with pytest.raises(CorpusError, match=r"(?s)a.jsonl, line 2: 'text' is null.*raise max_bad_documents"):
        dataset(spoiled, vocab)


def test_the_command_counts_the_bad_documents(spoiled, capsys):
    assert main(["corpus", str(spoiled), "--max-bad-documents", "6"]) == 0
    assert "0 bad and 0 empty shards, 6 bad sentences" in capsys.readouterr().out

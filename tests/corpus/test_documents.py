"""JSON Lines, Parquet and zstd."""

import gzip
import io

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from robust_tpu import CorpusError, Tokenizer, write_vocabulary
from robust_tpu.data.text import documents

from .samples import dataset, write
from .subword_models import json_lines

TEXTS = ["a b", "café €", "c a"] * 200
LINES = "\n".join([*TEXTS, ""]).encode()
JSON = json_lines(TEXTS, "body").encode()


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=250)
    return file.getvalue()


GOOD = {
    "a.jsonl": JSON,
    "A.NDJSON": b"\xef\xbb\xbf" + JSON.replace(b"\n", b"\r\n\r\n"),
    "c4-train.00000-of-01024.json.gz": gzip.compress(JSON),
    "a.jsonl.zst": zstandard.compress(JSON[:99]) + zstandard.compress(JSON[99:]),
    "a.txt.zst": zstandard.compress(LINES),
    "a.parquet": parquet(id=range(len(TEXTS)), body=TEXTS),
}
BAD = [
    ("a.jsonl", JSON[:-5], "line 600: not JSON"),
    ("a.jsonl", b'\n{"content": "a"}', r"line 2: no field 'body', only \['content'\]. Name yours with text_field"),
    ("a.jsonl", b'{"body": null}', "line 1: 'body' is null"),
    ("a.jsonl", b'{"body": "\\ud83d"}', "line 1: .* half a surrogate pair"),
    ("a.json", b'[{"body": "a"}]', "line 1: a JSON list"),
    ("a.jsonl.zst", zstandard.compress(JSON)[:-5], "truncated"),
    ("a.parquet", GOOD["a.parquet"][:-5], "truncated, corrupt or not Parquet"),
    ("a.parquet", parquet(text=["a"]), r"no field 'body', only \['text'\]"),
    ("a.parquet", parquet(body=["a", None]), "row 2: 'body' is null"),
    ("a.bin", GOOD["a.parquet"], r"ends in \.parquet"),
]


@pytest.fixture(params=["words", "subwords"])
def any_vocab(request, vocab):
    return vocab if request.param == "words" else Tokenizer(lambda text: list(text.encode()), eos=256)


@pytest.mark.parametrize("name", GOOD)
def test_every_format_gives_the_data_of_plain_text(tmp_path, any_vocab, name):
    plain = dataset(write(tmp_path / "plain", LINES), any_vocab)
    data = dataset(write(tmp_path / name, GOOD[name]), any_vocab, text_field="body")
    batches = data.iter_batches(4, 9, fingerprint=plain.fingerprint(4, 9))
    assert [b["token_ids"].tolist() for b in batches] == [b["token_ids"].tolist() for b in plain.iter_batches(4, 9)]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=range(len(BAD)))
def test_a_fault_is_named_with_its_place(tmp_path, any_vocab, name, content, message):
    with pytest.raises(CorpusError, match=f"{name}, .*{message}"):
        dataset(write(tmp_path / name, content), any_vocab, text_field="body")


def test_a_document_past_the_limit_is_refused(tmp_path, any_vocab, monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 300_000)
    for name, content in (("a.jsonl", json_lines(["a" * 300_001])), ("a.parquet", parquet(text=["a" * 300_001]))):
        with pytest.raises(CorpusError, match="limit of 300,000 bytes"):
            dataset(write(tmp_path / name, content), any_vocab)


def test_json_lines_under_another_name_are_warned_of(tmp_path, any_vocab, caplog):
    dataset(write(tmp_path / "part-0", JSON), any_vocab)
    assert "looks like JSON Lines" in caplog.text


def test_each_field_has_its_own_index_and_vocabulary(tmp_path, vocab):
    shard = write(tmp_path / "a.jsonl", '{"text": "a b", "title": "c"}')
    assert [dataset(shard, vocab, text_field=field).num_tokens for field in ("text", "title")] == [3, 2]
    write_vocabulary(shard, tmp_path / "written", text_field="title")
    assert (tmp_path / "written").read_text().split()[3:] == ["c"]

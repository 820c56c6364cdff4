"""ShardedLMDataset with a Tokenizer, against the tokenizers' own libraries."""

import os

import numpy as np
import pytest
import sentencepiece

from robust_tpu import ConfigError, CorpusError, Tokenizer
from robust_tpu.cli import main
from robust_tpu.data import parallel
from robust_tpu.data.text.subwords import encoder

from .samples import assert_same_batches, dataset, lanes, stacked, write
from .subword_models import DOCUMENTS, hugging_face, json_lines, saved, sentencepiece_model, tokenizer_json

SHUFFLED = {"test": False, "shuffle_on_load": True, "epochs": 2}


@pytest.fixture
def pattern(tmp_path):
    for shard in range(3):
        write(tmp_path / f"data/{shard}.jsonl", json_lines(DOCUMENTS[100 * shard : 100 * shard + 100]))
    return tmp_path / "data/*"


@pytest.fixture
def tokenizer(tmp_path):
    return Tokenizer(saved("sentencepiece", tmp_path)[0])


def documents(data):
    return [ids.tolist() for ids, _ in data.get_sentence()]


@pytest.mark.parametrize("kind", ["sentencepiece", "tokenizers"])
def test_each_document_is_the_librarys_ids_and_the_end_token(tmp_path, kind):
    texts = [*DOCUMENTS, "", "  two\nlines\r\n", "an end [SEP] </s> within", "\0", "long " * 3000]
    path, model, encode = saved(kind, tmp_path)
    shard = write(tmp_path / "a.jsonl", json_lines(texts))
    expected = [[*encode(text), 2] for text in texts]
    for tokenizer in (Tokenizer(path), Tokenizer(model), Tokenizer(encode, eos=2)):
        data = dataset(shard, tokenizer, pad_last_batch=True)
        assert documents(data) == expected
        batches = list(data.iter_batches(4, 50))
        targets, inputs = (lanes(batches, key)[lanes(batches, "weights") > 0] for key in ("next_token_id", "token_ids"))
        assert targets.tolist() == np.concatenate(expected).tolist()
        assert inputs.tolist() == [2, *targets[:-1]]
    tokenizer = Tokenizer(path)
    assert tokenizer.decode(tokenizer.encode("the café")[:-1]) == "the café"
    assert tokenizer.size > max(map(max, expected))


def test_sampling_truncation_and_padding_are_switched_off_on_a_copy(tmp_path):
    sampler = sentencepiece.SentencePieceProcessor(
        model_proto=sentencepiece_model(), enable_sampling=True, add_bos=True
    )
    text = DOCUMENTS[5]
    assert Tokenizer(sampler).encode(text).tolist() == [*saved("sentencepiece", tmp_path)[2](text), 2]
    cut = hugging_face(tokenizer_json(truncation={"max_length": 4, "stride": 0, "strategy": "LongestFirst"}))
    ids = saved("tokenizers", tmp_path)[2](text)
    assert Tokenizer(cut).encode(text).tolist() == [*ids, 2]
    assert Tokenizer(cut, add_special_tokens=True, eos="[UNK]").encode(text).tolist() == [1, *ids, 2, 0]
    assert len(cut.encode(text).ids) == 4


def test_hosts_resume_exactly_and_another_tokenizer_is_noticed(pattern, tokenizer, tmp_path):
    data = dataset(pattern, tokenizer, **SHUFFLED)
    batches, fingerprint = list(data.iter_batches(8, 20)), data.fingerprint(8, 20)
    hosts = [dataset(pattern, tokenizer, host_index=host, host_count=2, **SHUFFLED) for host in range(2)]
    halves = zip(*(host.iter_batches(4, 20, start_step=9, fingerprint=fingerprint) for host in hosts))
    assert_same_batches(map(stacked, halves), batches[9:])
    assert 2 * (data.num_tokens - data.num_dropped_tokens(8, 20)) == lanes(batches).size
    for other in (Tokenizer(saved("tokenizers", tmp_path)[0]), Tokenizer(tmp_path / "sp.model", eos=0)):
        with pytest.raises(CorpusError, match="differs from the saved fingerprint"):
            dataset(pattern, other, **SHUFFLED).iter_batches(8, 20, fingerprint=fingerprint)


def test_the_order_is_the_same_on_every_stack(pattern):
    data = dataset(pattern, Tokenizer(lambda text: list(text.encode()), eos=256), seed=5, **SHUFFLED)
    assert next(data.iter_batches(2, 8, start_step=1500))["next_token_id"].tolist() == [
        list(" is от".encode()),
        list(b"f\xc3\xa9 is \xd0"),
    ]


def test_segments_and_positions_tell_a_rows_documents_apart(tmp_path):
    shard = write(tmp_path / "a", "ab\nc\ndefg\n")
    data = dataset(shard, Tokenizer(lambda text: list(text.encode()), eos=ord("b")), segments=True, pad_last_batch=True)
    batches = list(data.iter_batches(1, 4))
    assert bytes(lanes(batches)[0].tolist()) == b"abbcbdefgb\0\0"
    assert lanes(batches, "segment_ids").tolist() == [[1, 1, 1, 2, 1, 2, 2, 2, 1, 1, 0, 0]]
    assert lanes(batches, "positions").tolist() == [[0, 1, 2, 0, 0, 0, 1, 2, 0, 1, 0, 0]]


def test_only_a_named_function_finds_its_ids_again(tmp_path):
    shard = write(tmp_path / "a", "text\n")

    def ids(number, **name):
        return documents(dataset(shard, Tokenizer(lambda _: np.array([number]), eos=0, **name)))

    assert [ids(1), ids(70_000), ids(3, name="v1"), ids(4, name="v1")] == [[[n, 0]] for n in (1, 70_000, 3, 3)]


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint16", ">i4"])
def test_a_function_may_return_any_array_of_integers(dtype):
    assert Tokenizer(lambda _: np.arange(1, 6, dtype=dtype)[::2], eos=0).encode("").tolist() == [1, 3, 5, 0]


@pytest.mark.parametrize("kind", ["sentencepiece", "tokenizers"])
def test_many_groups_keep_their_order_and_a_late_fault_its_line(tmp_path, monkeypatch, kind):
    path, _, encode = saved(kind, tmp_path)
    monkeypatch.setattr(encoder, "_CHARACTERS_A_CORE", 1)
    monkeypatch.setattr("robust_tpu.data.text.archives._CHUNK_BYTES", 512)
    lines = json_lines(DOCUMENTS)
    data = dataset(write(tmp_path / "good.jsonl", lines), Tokenizer(path))
    assert documents(data) == [[*encode(text), 2] for text in DOCUMENTS]
    with pytest.raises(CorpusError, match=f"line {len(DOCUMENTS) + 1}: no field 'text'"):
        dataset(write(tmp_path / "bad.jsonl", lines + "{}"), Tokenizer(path))


@pytest.mark.parametrize("kind", ["sentencepiece", "tokenizers"])
def test_worker_processes_give_the_same_ids_and_faults(pattern, tmp_path, monkeypatch, kind):
    path, _, encode = saved(kind, tmp_path)
    monkeypatch.setattr(encoder, "_PROCESS_BYTES", 0)
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    monkeypatch.setattr(encoder, "encode_all", None)  # Only the workers can tokenize.
    write(tmp_path / "data/bad.jsonl", "{}")
    with pytest.raises(CorpusError, match=r"bad\.jsonl, line 1: no field 'text'"):
        dataset(pattern, Tokenizer(path))
    data = dataset(pattern, Tokenizer(path), skip_bad_shards=True)
    assert documents(data) == [[*encode(text), 2] for text in DOCUMENTS]


def test_the_command_fills_the_cache_for_the_dataset(pattern, tokenizer, tmp_path, capsys):
    assert main(["corpus", str(pattern), "--tokenizer", str(tmp_path / "sp.model")]) == 0
    out = capsys.readouterr().out
    assert f"documents   300\ntokens      {dataset(pattern, tokenizer, progress='json').num_tokens:,} " in out
    assert "scanning" not in capsys.readouterr().err


def test_a_changed_copy_is_noticed_and_made_again(pattern, tokenizer):
    data = dataset(pattern, tokenizer)
    expected = documents(data)
    os.truncate(data._batches.corpus.shards[0].local, 10)
    with pytest.raises(CorpusError, match="cached copy"):
        documents(data)
    assert documents(dataset(pattern, tokenizer)) == expected


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("missing.model", {}, CorpusError, "no such file"),
        ("vocab.txt", {}, CorpusError, "not a SentencePiece model"),
        ("empty.model", {}, CorpusError, "not a SentencePiece model"),
        ("config.json", {}, CorpusError, r"not a tokenizer\.json"),
        ("sp.model", {"eos": "<nothing>"}, ConfigError, "not among"),
        ("sp.model", {"eos": 5000}, ConfigError, "not among"),
        ("sp.model", {"add_special_tokens": True}, ConfigError, "template"),
        (len, {}, ConfigError, "Pass the end token"),
        (str.split, {"eos": 0}, ConfigError, "list of integers"),
        (lambda _: [-1], {"eos": 0}, ConfigError, "list of integers"),
        (3, {}, ConfigError, "is not a tokenizer"),
    ],
)
def test_a_wrong_tokenizer_is_refused(tmp_path, monkeypatch, source, options, error, message):
    monkeypatch.chdir(tmp_path)
    for name, content in {
        "vocab.txt": "a\n",
        "empty.model": "",
        "config.json": "{}",
        "sp.model": sentencepiece_model(),
    }.items():
        write(tmp_path / name, content)
    with pytest.raises(error, match=message):
        dataset("vocab.txt", Tokenizer(source, **options))


@pytest.mark.parametrize("options", [{"bos": True}, {"bos": "[CLS]"}, {"bos": 1, "add_special_tokens": True}])
def test_each_document_has_the_start_token_exactly_once(tmp_path, caplog, options):
    tokenizer = Tokenizer(saved("tokenizers", tmp_path)[0], **options)
    is_doubled = "add_special_tokens" in options
    expected = [1, 4, 2, 2] if is_doubled else [1, 4, 2]
    assert documents(dataset(write(tmp_path / "a.txt", "the\n[CLS] the\n"), tokenizer)) == [expected] * 2
    assert (tokenizer.bos, tokenizer.encode("the").tolist()) == (1, expected)
    assert ("each document gets it twice" in caplog.text) == is_doubled


def test_a_segment_begins_at_the_start_token(tmp_path):
    tokenizer = Tokenizer(lambda text: [5] * len(text), eos=2, bos=1)
    batch = next(dataset(write(tmp_path / "a.txt", "a\nbb\nc\n"), tokenizer, segments=True).iter_batches(1, 10))
    assert batch["token_ids"].tolist() == [[2, 1, 5, 2, 1, 5, 5, 2, 1, 5]]
    assert batch["positions"].tolist() == [[0, 0, 1, 2, 0, 1, 2, 3, 0, 1]]


def test_sentencepiece_knows_its_start_token_and_a_function_does_not(tmp_path):
    path, model, encode = saved("sentencepiece", tmp_path)
    assert Tokenizer(path, bos=True).encode("the").tolist() == [model.bos_id(), *encode("the"), model.eos_id()]
    with pytest.raises(ConfigError, match="Pass the start token"):
        Tokenizer(encode, eos=2, bos=True)


@pytest.mark.stacks("estimator")
def test_an_equal_tokenizer_finds_the_commands_scan_and_another_is_warned_of(tmp_path, pattern, caplog):
    import transformers

    path, model, _ = saved("tokenizers", tmp_path)
    index, folder = tmp_path / "index", tmp_path / "model"
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(path), eos_token="[SEP]").save_pretrained(folder)
    assert main(["corpus", str(pattern), "--tokenizer", str(path), "--index-dir", str(index), "--bos"]) == 0
    for source in (model, folder, transformers.AutoTokenizer.from_pretrained(folder)):
        dataset(pattern, Tokenizer(source, bos=True), index_dir=index)
    assert len(list(index.rglob("*.ids"))) == 3
    assert "robust_tpu" not in [record.name for record in caplog.records]
    dataset(pattern, Tokenizer(path), index_dir=index)
    assert "holds a scan, but of other files, or with another tokenizer, bos" in caplog.text

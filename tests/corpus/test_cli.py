"""`robust-tpu corpus` and `write_vocabulary`."""

import pytest

from robust_tpu import CorpusError, write_vocabulary
from robust_tpu.cli import main
from tests.support.processes import cli

from .samples import write


@pytest.fixture
def pattern(tmp_path):
    write(tmp_path / "d/0", "b a b <S>\n\nc é b\n")
    write(tmp_path / "d/1", "é !!!MAXTERMID z\n")
    return str(tmp_path / "d/*")


def test_it_prints_the_counts_and_shows_progress(pattern, tmp_path, vocab):
    write(tmp_path / "d/2", "")
    result = cli("corpus", pattern, "--vocab", tmp_path / "vocab.txt", "--progress", "json")
    assert result.stdout.splitlines() == [
        "shards      2",
        "sentences   3",
        "tokens      13 (the words, and one for each sentence)",
        "problems    0 bad and 1 empty shards",
        "vocabulary  8 entries",
        "unknown     40.00% (4 of 10 words)",
    ]
    assert '"phase": "scanning"' in result.stderr and "Skipping empty shards" in result.stderr
    assert result.returncode == 0


def test_it_lists_every_bad_shard_and_exits_65(pattern, tmp_path, capsys):
    write(tmp_path / "d/x", b"a\n\xe9")
    write(tmp_path / "d/y", b"\xe9")
    assert main(["corpus", pattern]) == 65
    output = capsys.readouterr()
    assert "2 bad" in output.out and "d/x, line 2" in output.err and "d/y, line 1" in output.err
    assert main(["corpus", pattern, "--skip-bad-shards"]) == 0


@pytest.mark.parametrize(
    ("flags", "words"), [([], "b é a c z"), (["--max-size", "6"], "b é a"), (["--min-count", "2"], "b é")]
)
def test_it_writes_a_vocabulary_by_falling_count(pattern, tmp_path, flags, words):
    assert main(["corpus", pattern, "--write-vocab", str(tmp_path / "new"), *flags]) == 0
    assert (tmp_path / "new").read_text("utf-8").split("\n") == ["<S>", "</S>", "<UNK>", *words.split(), ""]


@pytest.mark.parametrize("flags", [["--max-size", "9"], ["--write-vocab", "new", "--max-size", "3"]])
def test_bad_flags_exit_78(pattern, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    assert main(["corpus", pattern, *flags]) == 78


def test_a_vocabulary_is_never_replaced_by_another(pattern, tmp_path):
    path = tmp_path / "new"
    assert write_vocabulary(pattern, path) == write_vocabulary(pattern, path) == 8
    before = path.read_bytes()
    with pytest.raises(CorpusError, match="exists and differs"):
        write_vocabulary(pattern, path, max_size=5)
    assert path.read_bytes() == before
    with pytest.raises(CorpusError, match="cannot be written"):
        write_vocabulary(pattern, tmp_path)

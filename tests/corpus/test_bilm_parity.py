"""The real bilm package is the oracle."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

from robust_tpu import ConfigError, UnicodeCharsVocabulary, Vocabulary

from .samples import SPECIAL, assert_same_array, assert_same_batches, bilm_data, dataset, write

pytestmark = pytest.mark.stacks("estimator", "legacy")

bilm = bilm_data()
SPACES = [chr(code) for code in range(0x3001) if chr(code).isspace() and chr(code) not in "\r\n"]
TRICKY = [
    *SPECIAL,
    "!!!MAXTERMID",
    "a\0",
    "\x1b",
    "\u200b",
    "\u180e",
    "\u2030",
    "¡",
    "à",
    "Å",
    "、",
    "😀" * 5,
    "b\ufeff",
]

words = st.one_of(
    st.text("abé", min_size=1, max_size=2),
    st.sampled_from(TRICKY),
    st.builds(
        lambda n, last: "x" * n + last, st.sampled_from([6, 7, 14, 15, 16, 31, 32, 47, 48]), st.sampled_from("aé")
    ),
)
spaces = st.one_of(st.just(" "), st.text(SPACES, min_size=1, max_size=2))
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
sentences = st.builds(
    lambda lead, pairs, end: lead + "".join(word + space for word, space in pairs)[:-1] + end,
    st.one_of(st.just(""), spaces),
    st.lists(st.tuples(words, spaces), min_size=1, max_size=8),
    line_ends,
)
shards = st.lists(st.lists(sentences, min_size=1, max_size=5).map("".join), min_size=1, max_size=3)
# With these, most entries are long, as in Devanagari.
LONG_ENTRIES = ["क" * 6 + str(number) for number in range(40)]
entries = st.builds(
    list.__add__,
    st.lists(st.one_of(words, words.map(" {}\t".format), st.just("")), max_size=30),
    st.sampled_from([[], LONG_ENTRIES]),
).flatmap(lambda some: st.permutations([*SPECIAL, *some]))
word_lengths = st.sampled_from([None, 3, 4, 17, 18, 19, 35, 50])


def vocabularies(folder, lines, max_word_length, line_end="\n"):
    """Ours and bilm's."""
    path = str(write(folder / "vocab", line_end.join(lines) + line_end))
    if max_word_length is None:
        return Vocabulary(path, encoding="utf-8"), bilm.Vocabulary(path)
    ours = UnicodeCharsVocabulary(path, max_word_length, encoding="utf-8")
    return ours, bilm.UnicodeCharsVocabulary(path, max_word_length)


def until_it_crashes(iterator):
    """Since Python 3.7, bilm's data ends in a RuntimeError."""
    items = []
    with pytest.raises(RuntimeError, match="generator raised StopIteration"):
        for item in iterator:
            items.append(item)
    return items


@given(shards, entries, word_lengths, st.integers(1, 4), st.sampled_from(["forward", "reverse", "both"]), st.booleans())
def test_batches_of_one_row_equal_bilms(texts, lines, max_word_length, num_steps, direction, bilms_vocabulary):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, text in enumerate(texts):
            write(folder / f"shard-{number}", text + "a b c\n")
        whole = str(write(folder / "whole", "".join(text + "a b c\n" for text in texts)))  # bilm's order is the OS's.
        ours, theirs = vocabularies(folder, lines, max_word_length)
        if direction == "both":
            expected = bilm.BidirectionalLMDataset(whole, theirs, test=True)
        else:
            expected = bilm.LMDataset(whole, theirs, reverse=direction == "reverse", test=True)
        options = {"reverse": direction == "reverse", "bidirectional": direction == "both", "encoding": "utf-8"}
        data = dataset(folder / "shard-*", theirs if bilms_vocabulary else ours, **options)
        assert_same_batches(data.iter_batches(1, num_steps), until_it_crashes(expected.iter_batches(1, num_steps)))


@given(st.lists(sentences, min_size=1, max_size=6), entries, word_lengths, st.booleans())
def test_sentences_equal_bilms(text, lines, max_word_length, reverse):
    with tempfile.TemporaryDirectory() as name:
        path = str(write(Path(name, "shard"), "".join(text)))
        ours, theirs = vocabularies(Path(name), lines, max_word_length)
        data, peer = dataset(path, ours, reverse=reverse, encoding="utf-8"), bilm.LMDataset(path, theirs, reverse, True)
        actual, expected = list(data.get_sentence()), until_it_crashes(peer.get_sentence())
    assert data.vocab is ours
    assert data.max_word_length == peer.max_word_length
    assert len(actual) == len(expected)
    for (ids, characters), (their_ids, their_characters) in zip(actual, expected):
        assert_same_array(ids, their_ids)
        assert_same_array(characters, their_characters)


@given(entries, word_lengths.filter(bool), line_ends, sentences, st.booleans())
def test_vocabularies_equal_bilms(lines, max_word_length, line_end, sentence, reverse):
    with tempfile.TemporaryDirectory() as name:
        ours, theirs = vocabularies(Path(name), lines, max_word_length, line_end)
    for field in ("bos", "eos", "unk", "size", "max_word_length", "bow_char", "eow_char", "pad_char"):
        assert getattr(ours, field) == getattr(theirs, field)
    for field in ("word_char_ids", "bos_chars", "eos_chars"):
        assert_same_array(getattr(ours, field), getattr(theirs, field))
    assert ours.decode(range(ours.size)) == theirs.decode(range(theirs.size))
    for word in [*lines, *sentence.split()]:
        assert ours.word_to_id(word) == theirs.word_to_id(word)
        assert_same_array(ours.word_to_char_ids(word), theirs.word_to_char_ids(word))
    for method in ("encode", "encode_chars"):
        for call in ((sentence, reverse), (sentence.split(), reverse, False), ("",)):
            assert_same_array(getattr(ours, method)(*call), getattr(theirs, method)(*call))


def test_a_corpus_of_many_blocks_equals_bilms(numbered):
    path = write(numbered.folder / "whole", b"".join(Path(shard).read_bytes() for shard in numbered.dataset().shards))
    theirs = bilm.UnicodeCharsVocabulary(str(numbered.folder / "vocab.txt"), 8)
    expected = until_it_crashes(bilm.BidirectionalLMDataset(str(path), theirs, test=True).iter_batches(1, 20))
    assert_same_batches(dataset(numbered.pattern, theirs, bidirectional=True).iter_batches(1, 20), expected)


def test_wide_batches_have_bilms_keys_shapes_and_dtypes(numbered):
    theirs = bilm.UnicodeCharsVocabulary(str(numbered.folder / "vocab.txt"), 8)
    expected = next(bilm.BidirectionalLMDataset(numbered.pattern, theirs).iter_batches(6, 5))
    actual = next(numbered.dataset(bidirectional=True).iter_batches(6, 5))
    assert {k: (v.shape, v.dtype) for k, v in actual.items()} == {k: (v.shape, v.dtype) for k, v in expected.items()}
    assert all(array.flags.c_contiguous and array.flags.writeable for array in actual.values())


def test_a_subclass_that_encodes_in_its_own_way_is_refused(tmp_path):
    class Lowering(bilm.Vocabulary):
        def word_to_id(self, word):
            return super().word_to_id(word.lower())

    vocab = Lowering(str(write(tmp_path / "vocab", "<S>\n</S>\n<UNK>\na\n")))
    assert np.array_equal(next(dataset(write(tmp_path / "low", "a a"), vocab).get_sentence())[0], [0, 3, 3, 1])
    with pytest.raises(ConfigError, match=r"Lowering.*unlike bilm's"):
        dataset(write(tmp_path / "mixed", "a A"), vocab)

"""The array code, against `str.split` and a dict."""

import sys

import pytest

from robust_tpu.data.text.bilm import words
from robust_tpu.data.text.bilm.table import WordTable


def test_every_character_splits_as_str_split_has_it():
    text = "x".join(chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000)
    assert words.split(words.as_text(text.encode())).as_bytes() == [word.encode() for word in text.split()]


@pytest.mark.parametrize("width", [16, 32])
def test_a_large_table_answers_as_a_dict_does(width):
    def word(number):
        return b"%x" % (number * 2654435761 % 2**32) * (1 + number % 11) + b"\0" * (number % 2)

    entries = [word(number % 60_000) for number in range(65_000)]
    asked = [word(number) for number in range(100_000)]
    table = WordTable(words.split(words.as_text(*entries)), width)
    ids = {entry: number for number, entry in enumerate(entries)}
    found = words.split(words.as_text(*asked))
    assert table.look_up(found, -7).tolist() == [ids.get(one, -7) for one in asked]
    assert sorted(table.repeats) == list(range(5000))

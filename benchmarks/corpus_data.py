"""A synthetic corpus shaped like one shard of the One Billion Word Benchmark, which ELMo was trained on."""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np

SENTENCES = 306_000
WORDS = 7_600_000
VOCABULARY = 793_471
SPECIAL = ["<S>", "</S>", "<UNK>"]
SCRIPTS = {"cyrillic": 0x430, "devanagari": 0x915}  # The first letter of each.
_DISTINCT_WORDS = 900_000  # The rarest are unknown: about 1% of the text.


def write(folder: Path) -> None:
    """Write vocab.txt, the corpus (one/), and ten times the corpus as one file (big/) and as 100 (many/).

    A folder for each of SCRIPTS has vocab.txt and one/ again, with each letter replaced.
    """
    random = np.random.RandomState(0)
    words = _spellings(random, _DISTINCT_WORDS)
    entries = [*SPECIAL, *words][:VOCABULARY]
    (folder / "vocab.txt").write_text("\n".join(entries) + "\n", "utf-8")
    lines = _sentences(random, words, SENTENCES, WORDS)
    for name in ("one", "big", "many"):
        (folder / name).mkdir()
    (folder / "one/0").write_text("".join(lines), "utf-8")
    with (folder / "big/0").open("wb") as big:
        for _ in range(10):
            with (folder / "one/0").open("rb") as one:
                shutil.copyfileobj(one, big)
    for number in range(100):
        (folder / f"many/{number:03}").write_text("".join(lines[number % 10 :: 10]), "utf-8")
    for script, first in SCRIPTS.items():
        letters = {ord(letter): first + number for number, letter in enumerate("abcdefghijklmnopqrstuvwxyzé")}
        (folder / script / "one").mkdir(parents=True)
        for name in ("vocab.txt", "one/0"):
            (folder / script / name).write_text((folder / name).read_text("utf-8").translate(letters), "utf-8")


def documents(count: int, sentences: int = 20) -> list[str]:
    """Of so many sentences each, drawn as those of the corpus are."""
    random, lines = np.random.RandomState(0), count * sentences
    text = _sentences(random, _spellings(random, _DISTINCT_WORDS), lines, lines * WORDS // SENTENCES)
    return ["".join(text[first : first + sentences]) for first in range(0, lines, sentences)]


def _spellings(random: np.random.RandomState, count: int) -> list[str]:
    """Distinct words. As in English, frequent ones are short, and a few are very long or not ASCII."""
    alphabet = np.array(list("abcdefghijklmnopqrstuvwxyz" * 20 + "é"))
    letters = "".join(random.choice(alphabet, 40 * count).tolist())
    lengths = 1 + random.poisson(1 + 0.5 * np.log(np.arange(1, 2 * count + 1)))
    ends = np.cumsum(lengths).tolist()
    return list(dict.fromkeys(letters[start:end] for start, end in zip([0, *ends], ends)))[:count]


def _sentences(random: np.random.RandomState, words: list[str], sentences: int, total: int) -> list[str]:
    zipf = 1 / np.arange(1, len(words) + 1)
    text = np.array(words, object)[random.choice(len(words), total, p=zipf / zipf.sum())].tolist()
    shares = random.gamma(4, size=sentences)
    ends = np.cumsum(1 + random.multinomial(total - sentences, shares / shares.sum())).tolist()
    return [" ".join(text[start:end]) + "\n" for start, end in zip([0, *ends], ends)]

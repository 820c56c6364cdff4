"""Small corpora, and ways to compare batches."""

import importlib.util
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from robust_tpu import ShardedLMDataset, UnicodeCharsVocabulary, Vocabulary

SPECIAL = ["<S>", "</S>", "<UNK>"]
BOS, EOS, UNK = range(3)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def vocabulary(folder, words, max_word_length=None):
    path = write(folder / "vocab.txt", "\n".join([*SPECIAL, *words]) + "\n")
    return UnicodeCharsVocabulary(path, max_word_length) if max_word_length else Vocabulary(path)


def dataset(pattern, vocab, **options):
    """A dataset that, unless told otherwise, reads its files once and in order."""
    return ShardedLMDataset(pattern, vocab, **{"test": True, "progress": "none", **options})


class Numbered:
    """A corpus in which every word occurs once, and the word with id n is "wn": an id tells where a token is from."""

    def __init__(self, folder, sentences=900, shards=3, max_word_length=8):
        self.folder = folder
        self.pattern = str(folder / "shards" / "*")
        ends = np.cumsum([len(SPECIAL), *(1 + number * number % 17 for number in range(sentences))]).tolist()
        self.sentences = [list(range(start, end)) for start, end in zip(ends, ends[1:])]
        self.ids = list(range(ends[0], ends[-1]))
        self.num_tokens = len(self.ids) + sentences
        lines = [" ".join(f"w{word}" for word in sentence) + "\n" for sentence in self.sentences]
        for shard in range(shards):
            part = lines[shard * sentences // shards : (shard + 1) * sentences // shards]
            write(folder / "shards" / f"{shard:03}.txt", "".join(part))
        self.vocab = vocabulary(folder, [f"w{word}" for word in self.ids], max_word_length)

    def dataset(self, **options):
        return dataset(self.pattern, self.vocab, **{"test": False, "shuffle_on_load": True, "epochs": 2, **options})


def lanes(batches, key="next_token_id"):
    """Each row's tokens through all the batches."""
    return np.concatenate([batch[key] for batch in batches], axis=1)


def stacked(parts):
    """The global batch, from the batches of all hosts or replicas."""
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def assert_same_batches(actual, expected):
    actual, expected = list(actual), list(expected)
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_same_array(ours[key], theirs[key])


def assert_same_array(ours, theirs):
    if theirs is None:
        assert ours is None
    else:
        assert (ours.dtype, ours.shape, ours.tolist()) == (theirs.dtype, theirs.shape, theirs.tolist())


def bilm_data():
    """The real `bilm.data`, without the seconds that its package takes to import TensorFlow."""
    return SimpleNamespace(**runpy.run_path(str(Path(importlib.util.find_spec("bilm").origin).with_name("data.py"))))

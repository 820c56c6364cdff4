import pytest

from . import samples


@pytest.fixture
def numbered(tmp_path):
    return samples.Numbered(tmp_path)


@pytest.fixture
def vocab(tmp_path):
    return samples.vocabulary(tmp_path, ["a", "b", "c", "café", "€"], max_word_length=8)

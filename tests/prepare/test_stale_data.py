"""A dataset is never "ready" with stale data, another dataset's data or a sample."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest
import tensorflow_datasets as tfds

from robust_tpu import PrepareError

from .builders import Toy, downloading, texts_in, toy, url_infos
from .origin import body

pytestmark = pytest.mark.stacks("estimator", "current")


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def write_zip(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.txt", text)
    return file


def advised_place(prepare, builder):
    with pytest.raises(PrepareError, match="HTTP 404") as refusal:
        prepare(builder)
    return Path(re.search(r"put it at (.*) and run again", str(refusal.value))[1])


@pytest.mark.parametrize("second", ["other", "data"], ids=["new data_dir", "deleted data_dir"])
def test_corrected_sources_give_the_new_content(prepare, origin, tmp_path, second):
    def texts(manager):
        unpacked = manager.extract(manager.manual_dir / "corpus.zip")
        fetched = manager.download([str(tmp_path / "source.txt"), origin.url("served.txt")])
        return [file.read_text() for file in (unpacked / "a.txt", *fetched)]

    for word, folder in [("old", tmp_path / "data"), ("new", tmp_path / second)]:
        shutil.rmtree(folder, ignore_errors=True)
        write_zip(folder / "downloads/manual/corpus.zip", f"manual {word}")
        write(tmp_path / "source.txt", f"local {word}")
        origin.serve("served.txt", f"served {word}".encode())
        builder = prepare(toy(texts, MANUAL_DOWNLOAD_INSTRUCTIONS="Make corpus.zip."), data_dir=folder)
        assert texts_in(builder) == [f"local {word}", f"manual {word}", f"served {word}"]


def test_a_download_is_reused_for_a_new_data_dir_only_if_its_etag_is_unchanged(prepare, origin, tmp_path):
    tagged, untagged = origin.serve("tagged.txt", b"a"), origin.serve("untagged.txt", b"b", [body(b"b")])
    for folder in ("one", "two"):
        assert texts_in(prepare(downloading(tagged, untagged), data_dir=tmp_path / folder)) == ["a", "b"]
    assert sorted(name for name, _ in origin.requests) == ["tagged.txt", "untagged.txt", "untagged.txt"]


def test_archives_of_one_name_are_extracted_apart(prepare, tmp_path):
    archives = [write_zip(tmp_path / language / "data.zip", language) for language in ("de", "en")]
    builder = toy(lambda manager: [(folder / "a.txt").read_text() for folder in manager.extract(archives)])
    assert texts_in(prepare(builder)) == ["de", "en"]


def test_another_datasets_manual_file_is_not_taken_for_a_dead_url(prepare, origin, data_dir):
    foreign, builder = write(data_dir / "downloads/manual/train.csv", "foreign"), downloading(origin.url("train.csv"))
    write(advised_place(prepare, builder), "mine")
    assert texts_in(prepare(builder)) == ["mine"]
    assert foreign.read_text() == "foreign"


def test_one_manual_file_does_not_stand_for_two_urls(prepare, origin, data_dir):
    first, second = downloading(origin.url("de/train.csv")), downloading(origin.url("en/train.csv"))
    second.VERSION = tfds.core.Version("2.0.0")
    place = advised_place(prepare, first)
    assert place == data_dir / "downloads/manual/train.csv"
    write(place, "de")
    assert texts_in(prepare(first)) == ["de"]
    write(advised_place(prepare, second), "en")
    assert texts_in(prepare(second)) == ["en"]


def test_a_manual_file_is_found_by_its_checksum_or_in_a_named_folder(prepare, origin, data_dir, tmp_path):
    url = origin.url("train.csv")
    write(tmp_path / "by_hand/train.csv", "named")
    assert texts_in(prepare(downloading(url), data_dir=tmp_path / "a", manual_dir=tmp_path / "by_hand")) == ["named"]
    write(data_dir / "downloads/manual/train.csv", "known")
    builder = toy(lambda manager: [manager.download(url).read_text()], url_infos=url_infos(url, b"known"))
    assert texts_in(prepare(builder)) == ["known"]


def test_a_sample_is_rebuilt_unless_it_is_what_is_asked_for(prepare, events):
    def count(limit):
        events.clear()
        config = tfds.download.DownloadConfig(max_examples_per_split=limit)
        return prepare(Toy, download_config=config).info.splits["train"].num_examples, bool(events.finished("generate"))

    assert [count(3), count(3), count(5), count(None)] == [(3, True), (3, False), (5, True), (40, True)]
    assert "only a sample" in events.notes()
    assert count(None) == (40, False)

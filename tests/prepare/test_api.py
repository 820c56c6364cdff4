"""What prepare_tfds makes, reports and refuses."""

import collections
import errno
import json
import os
import time

import pytest
import tensorflow_datasets as tfds

from benchmarks import prepare_movies
from robust_tpu import ConfigError, PrepareError
from robust_tpu.prepare import resources

from .builders import DATASET, Toy, archive, examples, files_in, leftovers, toy, unpacking, url_infos

pytestmark = pytest.mark.stacks("estimator", "current")

SHARDS = tfds.download.DownloadConfig(num_shards=3)
SHARD = "toy-train.tfrecord-00001-of-00003"
Usage = collections.namedtuple("Usage", "free")


class Sized(Toy):
    BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="small"), tfds.core.BuilderConfig(name="large"))
    VERSION = tfds.core.Version("2.0.0")
    SUPPORTED_VERSIONS = (tfds.core.Version("1.5.0"),)
    supported_versions = list(SUPPORTED_VERSIONS)  # noqa: RUF012

    def __init__(self, prefix="", **kwargs):
        super().__init__(**kwargs)
        self.prefix = prefix

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples([self.prefix + self.builder_config.name])}


def test_a_real_builder_gives_stocks_files_and_examples(prepare_apart, events, data_dir, tmp_path):
    with prepare_movies.served(reviews=50) as source:
        movies = prepare_movies.builder_class(*source)
        ours, stock = prepare_apart(movies), movies(data_dir=tmp_path / "stock")
        stock.download_and_prepare()
    assert files_in(data_dir / "movie_rationales") == files_in(tmp_path / "stock/movie_rationales")
    assert json.loads(ours.info.as_json) == json.loads(stock.info.as_json)
    for split, found in tfds.load("movie_rationales", data_dir=data_dir, download=False).items():
        expected = stock.as_dataset(split=split)
        assert list(map(repr, tfds.as_numpy(found))) == list(map(repr, tfds.as_numpy(expected)))
    done = {phase: events.finished(phase)[0].done for phase in ("download", "checksum", "extract", "generate", "write")}
    assert done == {"download": source[1], "checksum": source[1], "extract": source[1], "generate": 40, "write": 40}
    assert events.finished("publish")[0].done == sum(file.stat().length for file in ours.data_path.iterdir())
    assert events.finished("verify")[-1].done == 5
    assert "unpacked 53 files" in events.notes()
    assert all(event.eta is None for event in events if event.total is None)
    assert not leftovers(data_dir)


def test_a_ready_dataset_needs_no_build(prepare, data_dir, monkeypatch):
    Toy(data_dir=data_dir).download_and_prepare()
    monkeypatch.setattr("robust_tpu.prepare.process.run_build", None)
    monkeypatch.setattr("robust_tpu.prepare.verify._count_records", None)
    assert prepare("toy").info.splits["test"].num_examples == 10


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[20] ^= 1
    time.sleep(0.02)  # For a later modification time.
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        (SHARD, os.remove, "1 of 3 shards of 'train' are missing"),
        (SHARD, lambda file: os.truncate(file, 0), "is empty"),
        (SHARD, lambda file: os.truncate(file, file.stat().st_size - 5), "truncated or corrupt"),
        (SHARD, lambda file: file.write_bytes(file.read_bytes() * 2), "examples, not"),
        (SHARD, flip_a_byte, "truncated or corrupt"),
        ("dataset_info.json", os.remove, "dataset_info.json is missing"),
        ("dataset_info.json", lambda file: os.truncate(file, 30), "is not JSON"),
        ("dataset_info.json", lambda file: file.write_text("[1]"), "lists no splits"),
        ("features.json", os.remove, "features.json is missing"),
    ],
)
def test_a_damaged_dataset_is_rebuilt_around_the_users_files(prepare, data_dir, events, name, damage, reason):
    folder = data_dir / DATASET
    prepare(Toy, download_config=SHARDS)
    whole = examples(folder)
    mine = [folder / "notes.txt", folder.parent / "incomplete.ABC123_1.0.0"]
    for file in mine:
        file.write_text("mine")
    damage(folder / name)
    prepare(Toy, download_config=SHARDS)
    assert reason in events.notes()
    assert examples(folder) == whole
    assert [file.read_text() for file in mine] == ["mine", "mine"]


def test_verifying_records_finds_what_sizes_cannot(prepare, data_dir, events):
    prepare(Toy, download_config=SHARDS)
    flip_a_byte(data_dir / DATASET / SHARD)
    os.utime(data_dir / DATASET / SHARD, (0, 0))
    prepare(Toy)
    assert "damaged" not in events.notes()
    prepare(Toy, verify="records")
    assert "truncated or corrupt" in events.notes()


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_other_formats_are_built_and_verified(prepare, data_dir, events, file_format):
    assert len(prepare(Toy(data_dir=data_dir), file_format=file_format).as_data_source("test")) == 10
    assert prepare("toy").info.file_format.value == file_format
    assert "damaged" not in events.notes()
    os.truncate(data_dir / DATASET / f"toy-test.{file_format}-00000-of-00001", 100)
    prepare(Toy, file_format=file_format)
    assert "damaged" in events.notes()
    with pytest.raises(PrepareError, match="another file format"):
        prepare(Toy, file_format="tfrecord")


def test_a_failed_rebuild_leaves_what_was_there(prepare, data_dir):
    prepare(Toy, download_config=SHARDS)
    (data_dir / DATASET / SHARD).unlink()
    before = files_in(data_dir)
    with pytest.raises(PrepareError, match=r"(?s)builder of toy/1.0.0 failed: ZeroDivisionError.*test_api.py"):
        prepare(toy(lambda _: [1 / 0]))
    assert files_in(data_dir) == before


def test_a_failed_publish_is_finished_without_generating_again(prepare, data_dir, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(PrepareError):
        patch.setattr("robust_tpu.prepare.build.run.publish", lambda *_: os.stat("/nonexistent"))
        prepare(Toy)
    assert prepare(toy(lambda _: [1 / 0])).info.splits["train"].num_examples == 40
    assert not leftovers(data_dir)


def test_a_download_mode_can_force_a_rebuild(prepare, data_dir):
    prepare(toy(lambda _: ["old"]))
    config = tfds.download.DownloadConfig(download_mode=tfds.GenerateMode.REUSE_CACHE_IF_EXISTS)
    prepare(toy(lambda _: ["new"]), download_config=config)
    assert examples(data_dir / DATASET) == {"train": ["new"]}


def test_configs_are_laid_out_as_by_stock(prepare, data_dir, tmp_path):
    assert prepare("sized/large:2.*.*").info.full_name == "sized/large/2.0.0"
    Sized(config="large", data_dir=tmp_path / "stock").download_and_prepare()
    assert files_in(data_dir) == files_in(tmp_path / "stock")


def test_a_builder_keeps_its_state_and_learns_of_its_data(prepare, data_dir):
    builder = Sized(prefix="very ", config="large", data_dir=data_dir)
    assert not builder.info.splits
    assert prepare(builder) is builder
    assert [example["text"] for example in tfds.as_numpy(builder.as_dataset("train"))] == [b"very large"]


def test_a_read_only_builder_with_a_shard_missing_is_rebuilt(prepare, data_dir):
    prepare(Toy, download_config=SHARDS)
    (data_dir / DATASET / SHARD).unlink()
    assert len(list(prepare(tfds.builder_from_directory(data_dir / DATASET)).as_dataset("train"))) == 40


@pytest.mark.parametrize("version", ["1.5.0", "1.0.0"])
def test_an_old_version_is_refused_unless_it_is_there(prepare, data_dir, version):
    with pytest.raises(PrepareError, match=f"generates version 2.0.0, not {version}"):
        prepare(f"sized/small:{version}")
    prepare(toy(name="sized", BUILDER_CONFIGS=Sized.BUILDER_CONFIGS, VERSION=tfds.core.Version(version)))
    assert prepare(f"sized/small:{version}").info.splits["train"].num_examples == 40


def test_a_dataset_without_code_is_verified(prepare):
    prepare(toy(name="codeless"))
    assert prepare("codeless").info.full_name == "codeless/1.0.0"


def test_the_default_data_dir_is_that_of_tfds(prepare, data_dir, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(data_dir))
    assert prepare(Toy, data_dir=None).data_dir == str(data_dir / DATASET)


def test_a_shard_based_builder_shows_progress(prepare, events):
    class Sharded(tfds.core.dataset_builder.ShardBasedBuilder, skip_registration=True):
        VERSION, _info = Toy.VERSION, Toy._info

        def _shard_iterators_per_split(self, dl_manager):
            return {"train": [lambda: Toy._generate_examples(self, "abc")] * 2}

    assert prepare(Sharded).info.splits["train"].shard_lengths == [3, 3]
    assert events.finished("generate")[-1].done == 6


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ("movie_rationale", {}, "Did you mean movie_rationales"),
        ("sized/medium", {}, "medium not found"),
        ("toy:1", {}, "dataset='toy:1'"),
        ("no name!", {}, "NAME/CONFIG"),
        (7, {}, "is not a TFDS name"),
        ("toy", {"stall_timeout": 0}, "stall_timeout=0"),
        ("toy", {"report_every": "often"}, "report_every"),
        ("toy", {"retries": -1}, "retries=-1"),
        ("toy", {"verify": True}, "sizes, records"),
        ("toy", {"data_dir": __file__}, "is a file"),
        ("toy", {"data_dir": ""}, "must be a folder"),
        ("toy", {"data_dir": "gs:/bucket"}, "pathlib drops a slash"),
        ("toy", {"data_dir": "gs://bucket.invalid", "offline": True}, "lookup_timeout=0"),
        ("toy", {"scratch_dir": "gs://bucket.invalid"}, "local disk"),
        ("toy", {"builder_kwargs": {"colour": 1}}, "colour"),
    ],
)
def test_bad_arguments_are_refused(prepare, data_dir, dataset, options, message):
    with pytest.raises(ConfigError, match=message):
        prepare(dataset, **options)
    assert not data_dir.exists()


def test_the_disk_check_shows_its_arithmetic(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: Usage(free=70))
    uses = [resources.Use("download", tmp_path, 100, cached=90), resources.Use("output", tmp_path / "new", 50)]
    (volume,) = resources.volumes([*uses, resources.Use("output", "gs://bucket.invalid", 999)])
    assert volume.fits
    assert "60 bytes needed (download 100 bytes - cached 90 bytes + output 50 bytes), 70 bytes free" in str(volume)


def test_too_little_space_is_refused_before_downloading_and_cached_bytes_count_once(prepare, origin, monkeypatch):
    content = b"text" * 25
    builder = unpacking(origin.serve("a.txt", content), content)
    monkeypatch.setattr("shutil.disk_usage", lambda _: Usage(free=70))
    with pytest.raises(PrepareError, match=r"at least 100 bytes needed .*extraction unknown.* 70 bytes free"):
        prepare(builder)
    assert not origin.requests
    prepare(builder, check_space=False)
    prepare(toy(url_infos=builder.url_infos, VERSION=tfds.core.Version("2.0.0")))


def test_manual_files_take_no_scratch_space(prepare, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: Usage(free=70))
    builder = toy(url_infos=url_infos("by-hand/a.txt", b"text" * 25), MANUAL_DOWNLOAD_INSTRUCTIONS="Ask for it.")
    assert prepare(builder).info.splits["test"].num_examples == 10


def test_a_size_that_only_the_server_knows_is_checked_too(prepare, origin, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: Usage(free=70))
    with pytest.raises(PrepareError, match=r"Not enough disk space.* is 100 bytes, and 70 bytes is free"):
        prepare(unpacking(origin.serve("a.txt", b"text" * 25)))


def test_space_for_extraction_is_checked(prepare, origin, monkeypatch):
    url = origin.serve("a.tar.gz", archive())

    def texts(manager):
        file = manager.download(url)
        monkeypatch.setattr("shutil.disk_usage", lambda _: Usage(free=70))
        return [manager.extract(file)]

    with pytest.raises(PrepareError, match=r"Not enough disk space.*unpacking"):
        prepare(toy(texts))


def test_a_disk_that_fills_up_is_named(prepare, data_dir):
    def texts(_):
        with open("/dev/full", "wb", buffering=0) as full:
            yield full.write(b"x")

    with pytest.raises(PrepareError, match=f"A disk is full: .*{errno.ENOSPC}"):
        prepare(toy(texts))
    assert not leftovers(data_dir)


def test_a_low_open_file_limit_is_told_before_downloading(prepare, events, monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda _: (256, 256))
    assert resources.open_files_warning(2**20) is None
    assert "limit of 1100" in resources.open_files_warning(2**31)
    prepare(Toy)
    assert "(ulimit -Hn) is 256" in events.notes()

"""Fails, by name, when TFDS moves something private that prepare's tfds_internals.py or tfds_patches.py relies on."""

import functools
import importlib
import inspect
import re

import pytest
import tensorflow_datasets as tfds

from robust_tpu.prepare import tfds_internals
from robust_tpu.prepare.build import tfds_patches

from .builders import Toy

pytestmark = pytest.mark.stacks("estimator", "current")

# Modules of tensorflow_datasets.core, and their names. Of "a|b", each release has one.
NAMES = {
    "dataset_builder": "DatasetBuilder._log_download_bytes DatasetBuilder._log_download_done",
    "dataset_info": "DatasetInfo.set_file_format DatasetInfo.read_from_directory",
    "download.checksums": "UrlInfo compute_url_info _CHECKSUM_DIRS|_CUSTOM_CHECKSUM_DIRS",
    "download.download_manager": "NonMatchingChecksumError DownloadManager._downloader DownloadManager._extractor "
    "_map_promise",
    "download.downloader": "DownloadResult _Downloader.download _DRIVE_URL _get_filename _open_url",
    "download.extractor": "iter_archive",
    "download.resource": "get_dl_fname is_locally_cached|Resource.exists_locally",
    "naming": "FilenameInfo.from_str ShardedFileTemplate parse_builder_name_kwargs",
    "proto": "dataset_info_pb2.DatasetInfo",
    "read_only_builder": "ReadOnlyBuilder",
    "registered": "DatasetNotFoundError imported_builder_cls",
    "split_builder": "_SplitInfoFuture SplitBuilder.normalize_legacy_split_generators "
    "SplitBuilder.submit_split_generation",
    "splits": "SplitDict.from_proto SplitInfo",
    "utils": "Size has_sufficient_disk_space incomplete_dir tqdm",
    "utils.file_utils": "list_data_dirs",
    "utils.gcs_utils": "GCS_ROOT_DIR _is_gcs_disabled download_gcs_dataset is_dataset_on_gcs",
    "utils.lazy_imports_utils": "tensorflow.module_name",
    "utils.py_utils": "is_notebook",
    "writer": "BeamWriter.inc_counter",
}
BUILDER = ["_builder_config", "_checksums_path", "_data_dir", "_data_dir_root", "_original_state"]
MANAGER = ["_force_extraction", "_max_simultaneous_downloads", "_url_infos", "register_checksums"]
OF_BEAM = {"_beam_runner": "split_builder.SplitBuilder", "_filename_template": "writer.BeamWriter"}


def has(thing, name):
    return functools.reduce(lambda owner, part: getattr(owner, part, has), name.split("."), thing) is not has


@pytest.mark.parametrize("module", NAMES)
def test_the_names_of_a_module(module):
    imported = importlib.import_module(f"tensorflow_datasets.core.{module}")
    assert [names for names in NAMES[module].split() if not any(has(imported, one) for one in names.split("|"))] == []


def test_the_names_of_a_builder_a_download_manager_and_a_path(tmp_path):
    builder, manager = Toy(data_dir=tmp_path), tfds.download.DownloadManager(download_dir=tmp_path)
    assert [name for name in BUILDER if not has(builder, name)] == []
    assert [name for name in MANAGER if not has(manager, name)] == []
    assert has(builder.data_path, "_backend")
    assert tfds_internals.data_dirs()[0].endswith("tensorflow_datasets")  # Its function differs between releases.


@pytest.mark.parametrize(("name", "owner"), OF_BEAM.items())
def test_the_names_that_beam_builds_use(name, owner):
    module, _, cls = owner.partition(".")
    assert (
        name in getattr(importlib.import_module(f"tensorflow_datasets.core.{module}"), cls).__init__.__code__.co_names
    )


def test_every_module_and_private_name_in_use_is_listed_here():
    source = inspect.getsource(tfds_internals) + inspect.getsource(tfds_patches)
    listed = {*re.findall(r"\w+", " ".join(NAMES.values())), *BUILDER, *MANAGER, *OF_BEAM, "_backend"}
    assert set(re.findall(r'\bcore\("([\w.]+)"\)', source)) - {"constants"} == set(NAMES)
    assert set(re.findall(r"(?<!self)\.(_[A-Za-z]\w*)", source)) <= listed

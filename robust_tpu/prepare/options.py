"""The options of a prepare, and their checks."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Mapping

from ..base import arguments
from ..base.storage import PathLike, absolute, is_remote

STALL_TIMEOUT = 1800.0
LOOKUP_TIMEOUT = 10.0
RETRIES = 5
VERIFY = ("sizes", "records")
_REBUILDING_MODES = ("REUSE_CACHE_IF_EXISTS", "FORCE_REDOWNLOAD")  # Of TFDS's GenerateMode.
_BUCKET_SCHEMES = ("gs://", "s3://", "az://")


@dataclass
class PrepareOptions:
    """The arguments of `prepare_tfds`, whose docstring describes them."""

    data_dir: PathLike | None = None
    scratch_dir: PathLike | None = None
    manual_dir: PathLike | None = None
    stall_timeout: float = STALL_TIMEOUT
    retries: int = RETRIES
    offline: bool = False
    lookup_timeout: float = LOOKUP_TIMEOUT
    direct: bool | None = None
    check_space: bool = True
    verify: str = "sizes"
    beam_runner: Any = None
    beam_options: Any = None
    download_config: Any = None
    file_format: Any = None
    builder_kwargs: Mapping[str, Any] | None = None
    substitute_versions: bool = False

    def __post_init__(self) -> None:
        self.stall_timeout = arguments.seconds("stall_timeout", self.stall_timeout)
        self.retries = arguments.integer("retries", self.retries, minimum=0)
        if self.lookup_timeout != 0:
            self.lookup_timeout = arguments.seconds("lookup_timeout", self.lookup_timeout)
        if self.verify not in VERIFY:
            arguments.refuse("verify", self.verify, "not a way to verify", f"Use one of {', '.join(VERIFY)}.")
        if self.download_config is not None:
            self._adopt_download_config(self.download_config)
        self.data_dir = self.checked_folder("data_dir", self.data_dir)
        self.manual_dir = self.checked_folder("manual_dir", self.manual_dir)
        self.scratch_dir = self.checked_folder("scratch_dir", self.scratch_dir)
        if self.scratch_dir and is_remote(self.scratch_dir):
            arguments.refuse("scratch_dir", self.scratch_dir, "must be on a local disk", "Pass a local folder.")

    @property
    def rebuild(self) -> bool:
        """Whether the download mode asks to replace even a ready dataset."""
        if self.download_config is None:
            return False
        return self.download_config.download_mode.name in _REBUILDING_MODES

    @property
    def max_examples(self) -> int | None:
        if self.download_config is None:
            return None
        return self.download_config.max_examples_per_split

    def checked_folder(self, field: str, value: Any) -> str | None:
        """`value` as an absolute path or a bucket's URL."""
        if value is None:
            return None
        if not isinstance(value, (str, os.PathLike)) or not os.fspath(value).strip():
            fix = "For example, pass '/data/tfds' or 'gs://bucket/tfds'."
            arguments.refuse(field, value, "must be a folder's path", fix)
        path = os.fspath(value)
        if path.startswith("gs:") and not path.startswith("gs://"):
            arguments.refuse(field, path, "a bucket's URL starts with gs://", "Pass a str: pathlib drops a slash.")
        if is_remote(path):
            return self._checked_url(field, path)
        path = absolute(path)
        if os.path.exists(path) and not os.path.isdir(path):
            arguments.refuse(field, path, "is a file", "Pass a folder.")
        return path

    def _checked_url(self, field: str, url: str) -> str:
        after_scheme = url.partition("://")[2]
        if not url.startswith(_BUCKET_SCHEMES) or not after_scheme.strip("/"):
            arguments.refuse(field, url, "is not a bucket that TFDS can use", "For example, pass 'gs://bucket/tfds'.")
        if self.offline:
            fix = "To skip only the look-up in TFDS's public bucket, pass lookup_timeout=0 instead."
            arguments.refuse(field, url, "cannot be reached with offline=True", fix)
        return url.rstrip("/")

    def _adopt_download_config(self, config: Any) -> None:
        """Check the user's DownloadConfig, and take from it the options that were not given."""
        mode: Any = getattr(config, "download_mode", None)
        if not hasattr(mode, "name"):
            arguments.refuse("download_config", config, "has no GenerateMode", "Pass a tfds.download.DownloadConfig.")
        if mode.name == "UPDATE_DATASET_INFO":
            fix = "Call the builder's download_and_prepare for that."
            arguments.refuse("download_config.download_mode", mode, "prepares nothing", fix)
        self.manual_dir = self.manual_dir or config.manual_dir
        self.beam_runner = self.beam_runner or config.beam_runner
        self.beam_options = self.beam_options or config.beam_options

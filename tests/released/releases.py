"""The releases, each with a folder of samples that its own code wrote.

Never write a sample again: give a new release a new folder. Only paths and host names in them were replaced.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple


class Release(NamedTuple):
    commit: str
    folder: Path

    def __str__(self):
        return self.commit

    def json(self, name):
        return json.loads((self.folder / name).read_text("utf-8"))

    def lines(self, name):
        return json_lines((self.folder / name).read_bytes())

    def copy(self, name, target):
        """Copy a folder of samples, for a test that may write to it."""
        return Path(shutil.copytree(self.folder / name, target))


FIRST = Release("857d153", Path(__file__).with_name("samples"))
SECOND = Release("f6fbaf2", Path(__file__).with_name("samples-f6fbaf2"))
RELEASES = [FIRST, SECOND]


def json_lines(content):
    return [json.loads(line) for line in content.splitlines() if line]


def lost_fields(new, old, measured=None, path=""):
    """The places in `old` that `new` lacks, or where it has another type or another value. It may add fields.

    Under the keys in `measured`, or under all if that is None, values differ from run to run. There a value may be
    null, a list may have any length, and only the types and a "version" must agree.
    """
    if measured is None and None in (new, old):
        return []
    if type(new) is not type(old) and (type(old), type(new)) != (float, int):
        return [f"{path}: {old!r} became {new!r}"]
    if isinstance(old, dict):
        lost = [f"{path}/{key} is missing" for key in old if key not in new]
        for key in filter(new.__contains__, old):
            within = () if key == "version" else None if measured is None or key in measured else measured
            lost += lost_fields(new[key], old[key], within, f"{path}/{key}")
        return lost
    if isinstance(old, list) and (measured is None or len(new) == len(old)):
        return [one for at, pair in enumerate(zip(new, old)) for one in lost_fields(*pair, measured, f"{path}/{at}")]
    return [] if measured is None or new == old else [f"{path}: {old!r} became {new!r}"]


def without_split(record):
    """Which kinds of time an attempt has is a matter of chance."""
    return {**record, "split": {}} if "split" in record else record

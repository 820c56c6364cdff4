"""What the supervisor does with a model folder, in one call each."""

from unittest import mock

from robust_tpu.model_dir import repair
from robust_tpu.model_dir.folder import ModelFolder
from robust_tpu.model_dir.status import HostStatus, Timing


def looked_at(path):
    folder = ModelFolder(str(path))
    folder.refresh()
    return folder


def newest(path):
    """The name and the step of the newest checkpoint of each series."""
    return sorted((saved.name, saved.step) for saved in looked_at(path).newest.values())


def repaired(path):
    """Repair the folder, and return the warnings about what could not be."""
    with mock.patch.object(Timing, "of", return_value=Timing(poll=0, keepalive=0, silence=0)):  # Nothing else writes.
        return "\n".join(repair.repair(looked_at(path), HostStatus()).left)


def write(root, *names, content=b"x"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def contents(root):
    return sorted(path.read_bytes() for path in root.rglob("*") if path.is_file())

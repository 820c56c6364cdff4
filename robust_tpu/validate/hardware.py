"""TPU types, and the devices that each has."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..base import arguments
from ..errors import Problem
from .problems import error, product, warning

SPELLING_FIX = "Check the spelling: types look like v2-8, v3-32, v4-8, v5litepod-16, v5p-8, v6e-4, v6e-4x4 and tpu7x-8."

ROOT = Path("/")  # Where /dev and /sys are.
_GOOGLE_PCI_VENDOR_ID = "0x1ae0"
_TPU_PCI_DEVICE_IDS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083")


class Grid(NamedTuple):
    """A rectangle of chips."""

    rows: int
    columns: int

    def contains(self, other: Grid) -> bool:
        return other.rows <= self.rows and other.columns <= self.columns

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


class _Family(NamedTuple):
    cores_per_chip: int
    topology_axes: int
    max_cores: int
    chip_gib: int  # All of a chip's HBM. A program gets somewhat less.


_FAMILIES = {
    "v2": _Family(cores_per_chip=2, topology_axes=2, max_cores=512, chip_gib=16),
    "v3": _Family(cores_per_chip=2, topology_axes=2, max_cores=2048, chip_gib=32),
    "v4": _Family(cores_per_chip=2, topology_axes=3, max_cores=8192, chip_gib=32),
    "v5e": _Family(cores_per_chip=1, topology_axes=2, max_cores=256, chip_gib=16),
    "v5litepod": _Family(cores_per_chip=1, topology_axes=2, max_cores=256, chip_gib=16),
    "v5p": _Family(cores_per_chip=2, topology_axes=3, max_cores=17920, chip_gib=96),
    "v6e": _Family(cores_per_chip=1, topology_axes=2, max_cores=256, chip_gib=32),
    "tpu7": _Family(cores_per_chip=2, topology_axes=3, max_cores=512, chip_gib=192),
    "tpu7x": _Family(cores_per_chip=2, topology_axes=3, max_cores=18432, chip_gib=192),
}
_V2_AND_V3_GRIDS = {  # By the number of cores.
    8: Grid(2, 2),
    32: Grid(4, 4),
    64: Grid(4, 8),
    128: Grid(8, 8),
    256: Grid(8, 16),
    512: Grid(16, 16),
    1024: Grid(16, 32),
    2048: Grid(32, 32),
}
_V5E_AND_V6E_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)
_CORES_PER_HOST = 8  # In the families with two cores on a chip.


@dataclass(frozen=True)
class System:
    """The devices that a framework finds. `grid` is the arrangement of the chips, where the type fixes it."""

    name: str
    devices: int
    hosts: int
    devices_per_chip: int
    grid: Grid | None = None

    @property
    def device_memory(self) -> int:
        """In bytes."""
        family = _FAMILIES[self.name.partition("-")[0]]
        return family.chip_gib * 2**30 // self.devices_per_chip

    def __str__(self) -> str:
        text = f"the {self.name} shows {self.devices} devices on {self.hosts} host(s)"
        if self.grid is not None:
            text += f", as {self.grid} chips"
        return text


def systems(tpu_type: str | None) -> list[System]:
    """What a TPU of this type may turn out to be, the likeliest first. Empty if the type is not known."""
    name = _normalized(tpu_type)
    family, _, suffix = name.partition("-")
    if family not in _FAMILIES:
        return []
    cores = _count_cores(_FAMILIES[family], suffix)
    if cores is None:
        return []
    if family in ("v2", "v3"):
        return _v2_or_v3_systems(name, cores)
    if family in ("v4", "v5p"):
        return _v4_or_v5p_systems(name, cores)
    if family in ("tpu7", "tpu7x"):
        return _tpu7_systems(name, cores)
    return _v5e_or_v6e_systems(name, cores, suffix)


def likeliest_system(tpu_type: str | None) -> System | None:
    """Of a type's `systems`, it is the one with the fewest devices and the most memory on each."""
    candidates = systems(tpu_type)
    if not candidates:
        return None
    return candidates[0]


def _normalized(tpu_type: str | None) -> str:
    return str(tpu_type).strip().lower()


def _count_cores(family: _Family, suffix: str) -> int | None:
    """The suffix counts cores or, as in xpk's "v6e-4x4", is a topology of chips. None if it cannot be the family's."""
    if not re.fullmatch(r"[0-9]{1,5}(x[0-9]{1,5})*", suffix):
        return None
    sizes = [int(size) for size in suffix.split("x")]
    if len(sizes) == 1:
        cores = sizes[0]
    elif len(sizes) == family.topology_axes:
        cores = family.cores_per_chip * product(sizes)
    else:
        return None
    if not 0 < cores <= family.max_cores:
        return None
    return cores


def _v2_or_v3_systems(name: str, cores: int) -> list[System]:
    if cores not in _V2_AND_V3_GRIDS:
        return []
    grid = _V2_AND_V3_GRIDS[cores]
    orientations = sorted({grid, Grid(grid.columns, grid.rows)})
    hosts = cores // _CORES_PER_HOST
    return [System(name, devices=cores, hosts=hosts, devices_per_chip=2, grid=grid) for grid in orientations]


def _v4_or_v5p_systems(name: str, cores: int) -> list[System]:
    """The two cores of a chip usually act as one device."""
    if not _is_3d_slice(cores):
        return []
    hosts = cores // _CORES_PER_HOST
    return [
        System(name, devices=cores // 2, hosts=hosts, devices_per_chip=1),
        System(name, devices=cores, hosts=hosts, devices_per_chip=2),
    ]


def _tpu7_systems(name: str, cores: int) -> list[System]:
    if cores != 2 and not _is_3d_slice(cores):
        return []
    hosts = max(cores // _CORES_PER_HOST, 1)
    return [System(name, devices=cores, hosts=hosts, devices_per_chip=2)]


def _is_3d_slice(cores: int) -> bool:
    return cores in (8, 16, 32, 64) or cores % 128 == 0


def _v5e_or_v6e_systems(name: str, chips: int, suffix: str) -> list[System]:
    if chips not in _V5E_AND_V6E_SIZES:
        return []
    if chips < 8:
        chips_per_host = [chips]
    elif suffix == "8":  # A "v6e-8" is usually one host, and xpk's "v6e-2x4" is two.
        chips_per_host = [8, 4]
    else:
        chips_per_host = [4, 8]
    return [System(name, devices=chips, hosts=chips // per_host, devices_per_chip=1) for per_host in chips_per_host]


def runs_tensorflow(tpu_type: str | None) -> bool:
    return not _normalized(tpu_type).startswith("tpu7x")


def type_problems(tpu_type: str | None, field: str = "tpu_type", tensorflow: bool = True) -> list[Problem]:
    """`tensorflow` says whether the job needs TensorFlow on the TPU."""
    if tpu_type is not None and not isinstance(tpu_type, str):
        arguments.refuse(field, tpu_type, "must be the name of a TPU type", "For example, pass 'v3-8'.")
    if tensorflow and not runs_tensorflow(tpu_type):
        fix = "Use a TPU from v2 to v6e. To check a JAX or Keras mesh, name that framework."
        return [error("unsupported-tpu-type", field, tpu_type, "TPU7x does not run TensorFlow", fix)]
    if not tpu_type or systems(tpu_type):
        return []
    rule = "not a TPU type that this library knows, so nothing was checked against its size"
    return [warning("unknown-tpu-type", field, tpu_type, rule, SPELLING_FIX)]


def on_tpu_vm() -> bool:
    """Whether a TPU chip is attached to this machine."""
    try:
        if (ROOT / "dev/accel0").exists():
            return True
        return any(_is_tpu_chip(device) for device in (ROOT / "sys/bus/pci/devices").iterdir())
    except OSError:
        return False


def _is_tpu_chip(pci_device: Path) -> bool:
    if (pci_device / "vendor").read_text().strip() != _GOOGLE_PCI_VENDOR_ID:
        return False
    return (pci_device / "device").read_text().strip() in _TPU_PCI_DEVICE_IDS

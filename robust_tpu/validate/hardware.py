"""TPU types, and the devices that each has."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..base import arguments
from ..errors import Problem
from .problems import error, product, warning

_CHIP_GRIDS = {
    8: (2, 2),
    32: (4, 4),
    64: (4, 8),
    128: (8, 8),
    256: (8, 16),
    512: (16, 16),
    1024: (16, 32),
    2048: (32, 32),
}
_LITE_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)
_GIB = 2**30


class _Family(NamedTuple):
    cores_per_chip: int
    axes: int  # Of its topologies.
    most_cores: int
    chip_memory: int  # All of the HBM. A program gets somewhat less.


_FAMILIES = {
    "v2": _Family(2, 2, 512, 16 * _GIB),
    "v3": _Family(2, 2, 2048, 32 * _GIB),
    "v4": _Family(2, 3, 8192, 32 * _GIB),
    "v5e": _Family(1, 2, 256, 16 * _GIB),
    "v5litepod": _Family(1, 2, 256, 16 * _GIB),
    "v5p": _Family(2, 3, 17920, 96 * _GIB),
    "v6e": _Family(1, 2, 256, 32 * _GIB),
    "tpu7": _Family(2, 3, 512, 192 * _GIB),
    "tpu7x": _Family(2, 3, 18432, 192 * _GIB),
}
SPELLING = "Check the spelling: types look like v2-8, v3-32, v4-8, v5litepod-16, v5p-8, v6e-4, v6e-4x4 and tpu7x-8."

ROOT = Path("/")
_GOOGLE = "0x1ae0"
_TPU_CHIPS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083")


@dataclass(frozen=True)
class System:
    """The devices that a framework finds. `grid` is the arrangement of the chips, where the type fixes it."""

    name: str
    devices: int
    hosts: int
    devices_per_chip: int
    grid: tuple[int, int] | None = None

    @property
    def device_memory(self) -> int:
        """In bytes."""
        return _FAMILIES[self.name.partition("-")[0]].chip_memory // self.devices_per_chip

    def __str__(self) -> str:
        grid = f", as {self.grid[0]}x{self.grid[1]} chips" if self.grid else ""
        return f"the {self.name} shows {self.devices} devices on {self.hosts} host(s){grid}"


def systems(tpu_type: str | None) -> list[System]:
    """What a TPU of this type may turn out to be, the likeliest first. Empty if the type is not known."""
    name = _name(tpu_type)
    family, _, suffix = name.partition("-")
    cores = _cores(_FAMILIES[family], suffix) if family in _FAMILIES else 0
    if family in ("v2", "v3") and cores in _CHIP_GRIDS:
        rows, columns = _CHIP_GRIDS[cores]
        return [System(name, cores, cores // 8, 2, grid) for grid in sorted({(rows, columns), (columns, rows)})]
    is_3d_slice = cores in (8, 16, 32, 64) or (cores > 0 and cores % 128 == 0)
    if family in ("tpu7", "tpu7x") and (is_3d_slice or cores == 2):
        return [System(name, cores, max(cores // 8, 1), 2)]
    if family in ("v4", "v5p") and is_3d_slice:
        # The two cores of a chip usually act as one device.
        return [System(name, cores // 2, cores // 8, 1), System(name, cores, cores // 8, 2)]
    if family in ("v5litepod", "v5e", "v6e") and cores in _LITE_SIZES:
        return [System(name, cores, cores // chips, 1) for chips in _chips_per_host(cores, suffix)]
    return []


def _cores(family: _Family, suffix: str) -> int:
    """The suffix counts cores or, as in xpk's "v6e-4x4", is a topology of chips. 0 if the family has no such size."""
    if not re.fullmatch(r"[0-9]{1,5}(x[0-9]{1,5})*", suffix):
        return 0
    sizes = [int(size) for size in suffix.split("x")]
    if len(sizes) not in (1, family.axes):
        return 0
    cores = sizes[0] if len(sizes) == 1 else family.cores_per_chip * product(sizes)
    return cores if cores <= family.most_cores else 0


def _chips_per_host(chips: int, suffix: str) -> list[int]:
    """Of a v5e or a v6e, the likeliest first. A "v6e-8" is usually one host, and xpk's "v6e-2x4" is two."""
    if chips < 8:
        return [chips]
    return [8, 4] if suffix == "8" else [4, 8]


def runs_tensorflow(tpu_type: str | None) -> bool:
    return not _name(tpu_type).startswith("tpu7x")


def type_problems(tpu_type: str | None, field: str = "tpu_type", tensorflow: bool = True) -> list[Problem]:
    if tpu_type is not None and not isinstance(tpu_type, str):
        arguments.refuse(field, tpu_type, "must be the name of a TPU type", "For example, pass 'v3-8'.")
    if tensorflow and not runs_tensorflow(tpu_type):
        fix = "Use a TPU from v2 to v6e. To check a JAX or Keras mesh, name that framework."
        return [error("unsupported-tpu-type", field, tpu_type, "TPU7x does not run TensorFlow", fix)]
    if not tpu_type or systems(tpu_type):
        return []
    rule = "not a TPU type that this library knows, so nothing was checked against its size"
    return [warning("unknown-tpu-type", field, tpu_type, rule, SPELLING)]


def _name(tpu_type: str | None) -> str:
    return str(tpu_type).strip().lower()


def on_tpu_vm() -> bool:
    """Whether a TPU chip is attached to this machine."""
    try:
        return (ROOT / "dev/accel0").exists() or any(
            (device / "vendor").read_text().strip() == _GOOGLE and (device / "device").read_text().strip() in _TPU_CHIPS
            for device in (ROOT / "sys/bus/pci/devices").iterdir()
        )
    except OSError:
        return False

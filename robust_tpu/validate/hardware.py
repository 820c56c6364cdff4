"""TPU types, and the devices that each has."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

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
_LARGEST = {"v2": 512, "v3": 2048, "v4": 8192, "v5p": 12288, "tpu7x": 18432}

ROOT = Path("/")
_GOOGLE = "0x1ae0"
_TPU_CHIPS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f")


@dataclass(frozen=True)
class System:
    """The devices that a framework finds. `grid` is the arrangement of the chips, where the type fixes it."""

    name: str
    devices: int
    hosts: int
    devices_per_chip: int
    grid: tuple[int, int] | None = None

    def __str__(self) -> str:
        grid = f", as {self.grid[0]}x{self.grid[1]} chips" if self.grid else ""
        return f"the {self.name} shows {self.devices} devices on {self.hosts} host(s){grid}"


def systems(tpu_type: str | None) -> list[System]:
    """What a TPU of this type may turn out to be, the likeliest first. Empty if the type is not known."""
    match = re.fullmatch(r"(v[a-z0-9]+|tpu7x)-([0-9]{1,5})|(tpu7x)-([0-9]{1,2}(?:x[0-9]{1,2}){2})", _name(tpu_type))
    if not match:
        return []
    name, family = match[0], match[1] or match[3]
    size = int(match[2]) if match[2] else 2 * product(map(int, match[4].split("x")))
    if family in ("v2", "v3") and size in _CHIP_GRIDS and size <= _LARGEST[family]:
        rows, columns = _CHIP_GRIDS[size]
        return [System(name, size, size // 8, 2, grid) for grid in sorted({(rows, columns), (columns, rows)})]
    is_3d_slice = (size in (8, 16, 32, 64) or size % 128 == 0) and 0 < size <= _LARGEST.get(family, 0)
    if family == "tpu7x" and (is_3d_slice or size == 2):
        return [System(name, size, max(size // 8, 1), 2)]
    if family in ("v4", "v5p") and is_3d_slice:
        # The two cores of a chip usually act as one device.
        return [System(name, size // 2, size // 8, 1), System(name, size, size // 8, 2)]
    if family in ("v5litepod", "v5e", "v6e") and size in _LITE_SIZES:
        chips_per_host = [size] if size < 8 else [8, 4] if size == 8 else [4, 8]
        return [System(name, size, size // chips, 1) for chips in chips_per_host]
    return []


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
    fix = "Check the spelling: types look like v2-8, v3-32, v4-8, v5litepod-16, v5p-8, v6e-4 and tpu7x-8."
    return [warning("unknown-tpu-type", field, tpu_type, rule, fix)]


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

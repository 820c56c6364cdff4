"""TPU types, and what TensorFlow finds on each."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from ..base import arguments
from ..errors import Problem
from .problems import error, warning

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
_LARGEST = {"v2": 512, "v3": 2048, "v4": 8192, "v5p": 12288}

ROOT = Path("/")
_GOOGLE = "0x1ae0"
_TPU_CHIPS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f")


@dataclass(frozen=True)
class System:
    """The devices that TensorFlow finds. `grid` is the arrangement of the chips, where the type fixes it."""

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
    match = re.fullmatch(r"(v[a-z0-9]+)-([0-9]{1,5})", (tpu_type or "").strip().lower())
    if not match:
        return []
    name, family, size = match[0], match[1], int(match[2])
    if family in ("v2", "v3") and size in _CHIP_GRIDS and size <= _LARGEST[family]:
        rows, columns = _CHIP_GRIDS[size]
        return [System(name, size, size // 8, 2, grid) for grid in sorted({(rows, columns), (columns, rows)})]
    if family in ("v4", "v5p") and (size in (8, 16, 32, 64) or size % 128 == 0) and 0 < size <= _LARGEST[family]:
        # The two cores of a chip usually act as one device.
        return [System(name, size // 2, size // 8, 1), System(name, size, size // 8, 2)]
    if family in ("v5litepod", "v5e", "v6e") and size in _LITE_SIZES:
        chips_per_host = [size] if size < 8 else [8, 4] if size == 8 else [4, 8]
        return [System(name, size, size // chips, 1) for chips in chips_per_host]
    return []


def type_problems(tpu_type: str | None, field: str = "tpu_type") -> list[Problem]:
    if tpu_type is not None and not isinstance(tpu_type, str):
        arguments.refuse(field, tpu_type, "must be the name of a TPU type", "Pass, say, 'v3-8'.")
    if not tpu_type or systems(tpu_type):
        return []
    if tpu_type.strip().lower().startswith("tpu7x"):
        fix = "Use a TPU from v2 to v6e."
        return [error("unsupported-tpu-type", field, tpu_type, "TPU7x does not run TensorFlow", fix)]
    rule = "not a TPU type that this library knows, so nothing was checked against its size"
    fix = "Check the spelling: types look like v2-8, v3-32, v4-8, v5litepod-16, v5p-8 and v6e-4."
    return [warning("unknown-tpu-type", field, tpu_type, rule, fix)]


def on_tpu_vm() -> bool:
    """Whether a TPU chip is attached to this machine."""
    try:
        return (ROOT / "dev/accel0").exists() or any(
            (device / "vendor").read_text().strip() == _GOOGLE and (device / "device").read_text().strip() in _TPU_CHIPS
            for device in (ROOT / "sys/bus/pci/devices").iterdir()
        )
    except OSError:
        return False

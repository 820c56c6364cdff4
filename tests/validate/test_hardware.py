"""The table of TPU types, against figures recorded from the topologies of libtpu 0.0.55. It is not run here."""

import pytest

from robust_tpu.validate import hardware
from robust_tpu.validate.hardware import systems

RECORDED = {  # For each type, the devices and hosts of each configuration that was tried.
    **dict.fromkeys(["v2-8", "v3-8", "tpu7x-8"], ((8, 1),)),
    **dict.fromkeys(["v5e-16", "v6e-16", "v5p-32"], ((16, 4),)),
    "v3-32": ((32, 4),),
    "v4-8": ((8, 1), (4, 1)),
    "v4-32": ((32, 4),),
    "v5p-8": ((4, 1),),
    "v5e-8": ((8, 2),),
    "v6e-8": ((8, 2), (8, 1)),
}


@pytest.mark.parametrize("tpu_type", sorted(RECORDED))
def test_each_recorded_topology_is_a_reading_of_its_type(tpu_type):
    assert set(RECORDED[tpu_type]) <= {(system.devices, system.hosts) for system in systems(tpu_type)}


@pytest.mark.parametrize(
    ("topology", "size"),
    [
        ("v6e-1x1", "v6e-1"),
        ("v6e-4x4", "v6e-16"),
        ("V5litepod-8x16", "v5litepod-128"),
        ("v4-2x2x1", "v4-8"),
        ("v5p-4x4x116", "v5p-3712"),
        ("v5p-16x20x28", "v5p-17920"),
        ("tpu7-1x1x1", "tpu7-2"),
        ("tpu7x-4x12x116", "tpu7x-11136"),
    ],
)
def test_xpks_topologies_are_the_types_of_their_size(topology, size):
    def readings(tpu_type):
        return [(system.devices, system.hosts, system.device_memory) for system in systems(tpu_type)]

    assert readings(topology) == readings(size) != []


def test_xpk_puts_four_chips_on_a_host():
    assert [systems(name)[0].hosts for name in ("v6e-2x4", "v6e-8")] == [2, 1]


@pytest.mark.parametrize("name", ["v6e-2x2x4", "v4-2x2", "v6e-3x5", "v6e-32x32", "v5p-0x4x4", "v6e-4x", "v9-4x4", "v4"])
def test_a_topology_that_does_not_exist_is_unknown(name):
    assert systems(name) == []


@pytest.mark.stacks("current")
def test_the_chips_are_those_that_jax_knows():
    from jax._src import hardware_utils

    assert set(hardware._TPU_PCI_DEVICE_IDS) == set(hardware_utils._TPU_PCI_DEVICE_IDS)


@pytest.mark.stacks("current")
@pytest.mark.parametrize("family", ["v2", "v3", "v4", "v5e", "v5p", "v6e", "7", "7x"])
def test_a_chip_has_the_memory_that_jax_gives_it(family):
    from jax._src import tpu_info

    chip = tpu_info.ChipVersion[f"TPU_{family.upper()}"]
    theirs = tpu_info.get_tpu_info_for_chip(chip, 1).hbm_capacity_bytes * chip.num_physical_tensor_cores_per_chip
    system = systems(f"{family}-8".replace("7", "tpu7"))[0]
    assert 0.99 < system.device_memory * system.devices_per_chip / theirs < 1.08  # JAX rounds, and has a v2's in GB.

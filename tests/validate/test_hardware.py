"""The table of TPU types, against figures recorded from the topologies of libtpu 0.0.55. It is not run here."""

import pytest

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

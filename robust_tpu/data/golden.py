"""Spreading things evenly around a circle, by the golden ratio. Released orders depend on these results."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ..base.arrays import Array

_FRACTION = 0x9E3779B9  # Of the golden ratio, in 32 bits.


def turns(numbers: Array, size: int) -> Array:
    """A place below `size` for each number. Any run of consecutive numbers covers the circle evenly."""
    return numbers * _FRACTION % 2**32 * size // 2**32


def spread(size: int) -> Array:
    """A permutation of `range(size)` that puts neighbours far apart."""
    strides = itertools.count(size * _FRACTION // 2**32)
    stride = next(stride for stride in strides if math.gcd(stride, size) == 1)
    return np.arange(size, dtype=np.int64) * stride % size

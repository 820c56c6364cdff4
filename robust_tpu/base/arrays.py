"""The type of a NumPy array, for annotations. The NumPy of TensorFlow 1 has no `numpy.typing`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = np.ndarray

"""The values that a tensor between two layers is rounded to."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpnkit.export.quantization.calibration import Observations

SMALLEST_RANGE = 1e-6  # of values that were always zero


class Grid(NamedTuple):
    """Each value is scale * (an integer - zero_point)."""

    scale: NDArray[np.float32]
    zero_point: NDArray[Any]


def grid_for(name: str, observed: Observations, *, symmetric: bool) -> Grid:
    """TensorRT takes only symmetric int8. On a CPU, uint8 is what runs fast, and has twice the steps after a ReLU."""
    from onnxruntime.quantization.quant_utils import compute_scale_zp

    low, high = (np.array(bound, np.float32) for bound in observed.ranges[name][:, 0])
    limits = np.array([-127, 127], np.int8) if symmetric else np.array([0, 255], np.uint8)
    zero_point, scale = compute_scale_zp(low, high, *limits, symmetric=symmetric, min_real_range=SMALLEST_RANGE)
    return Grid(np.asarray(scale, np.float32), np.asarray(zero_point, limits.dtype))

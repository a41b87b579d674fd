"""The matrices that turn a 3x3 convolution of one tile into an elementwise product.

A tile of m x m outputs reads n x n inputs, n = m + 2. With all three flattened, Toom-Cook interpolation gives
`outputs = A @ ((G @ kernel) * (B @ inputs))`: n * n multiplications where the plain way takes 9 * m * m.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# For each m, the points that are interpolated besides infinity. These round least (Barabasz et al., 2020).
# The error is 7e-7 of the output's deviation for m = 4, and 2e-6 for m = 6. Larger tiles round much worse.
_POINTS = {4: (0, 1, -1, 0.5, -2), 5: (0, 1, -1, 0.5, -0.5, 2), 6: (0, 1, -1, 0.5, -0.5, 2, -2)}
TILES = tuple(_POINTS)


class Transforms(NamedTuple):
    kernel: NDArray[np.float32]  # G: [taps, 9]
    inputs: NDArray[np.float32]  # B: [taps, n * n]
    outputs: NDArray[np.float32]  # A: [m * m, taps]


def transforms(tile: int) -> Transforms:
    """The matrices for tiles of `tile` x `tile` outputs."""
    points = _POINTS[tile]
    along_one_axis = (
        _evaluation(points, 3),
        np.linalg.inv(_evaluation(points, tile + 2)).T.round(14),
        _evaluation(points, tile).T,
    )
    kernel, inputs, outputs = (np.kron(matrix, matrix).astype(np.float32) for matrix in along_one_axis)
    # An idle tap makes their number odd. With 64, all tiles' values for one tap would share a set of the cache.
    idle = (0, 1 - len(kernel) % 2)
    return Transforms(np.pad(kernel, [idle, (0, 0)]), np.pad(inputs, [idle, (0, 0)]), np.pad(outputs, [(0, 0), idle]))


def _evaluation(points: tuple[float, ...], terms: int) -> NDArray[np.float64]:
    """Takes a polynomial's coefficients to its values at `points`, and at infinity, where it is the last one."""
    at_infinity = np.eye(terms)[-1]
    return np.vstack([np.vander(np.array(points, np.float64), terms, increasing=True), at_infinity])

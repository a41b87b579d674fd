"""Matrix products that stay on the calling thread.

NumPy's OpenBLAS shares a large product among threads that spin while they wait. With a photo on every core already,
that costs far more than it saves.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_LARGEST = 1 << 18  # multiplications: OpenBLAS does up to this many on one thread


def pieces(left: Floats, output: Floats) -> list[tuple[Floats, Floats]]:
    """Views of `left` [M, K] and `output` [M, N], so that `matmul(part, right, out=result)` on each fills `output`."""
    rows = max(_LARGEST // (left.shape[1] * output.shape[1]), 1)
    count = -(-len(left) // rows)
    rows = -(-len(left) // count)  # evened out, which often leaves no remainder
    whole = len(left) // rows * rows
    stacked = left[:whole].reshape(-1, rows, left.shape[1]), output[:whole].reshape(-1, rows, output.shape[1])
    return [stacked, (left[whole:], output[whole:])] if whole < len(left) else [stacked]


def product(left: Floats, right: Floats) -> Floats:
    """`left` [M, K] times `right` [K, N]."""
    output = np.empty((len(left), right.shape[1]), np.float32)
    for part, result in pieces(left, output):
        np.matmul(part, right, out=result)
    return output

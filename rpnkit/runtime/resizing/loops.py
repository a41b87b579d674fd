"""The inner loops of resizing, which Numba compiles when a process first needs them.

They check no bounds, and release the GIL. Numba's disk cache is not used: it fails in a read-only container, and
processes that fill it together can read each other's stale code.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Taps = tuple[NDArray[np.uint32], NDArray[np.uint32], Floats]  # two old places for each new one, and the second's share

WEIGHT_BITS = 22  # of Pillow's fixed-point weights


def as_rows(pixels: NDArray[Any], count: int) -> NDArray[Any]:
    """`pixels` as `count` contiguous, read-only rows. Numba would compile again for each other kind of array."""
    rows = np.ascontiguousarray(pixels).reshape(count, -1)
    rows.flags.writeable = False
    return rows


@njit(nogil=True, fastmath={"contract"})  # fused multiply-adds, as in torch, take a fifth less time
def blend(rows: NDArray[Any], down: Taps, across: Taps, channels: tuple[Any, ...], row: Floats, target: Floats) -> None:
    """Fill `target` [C, h, w] bilinearly. `row` is scratch, as long as one of `rows`.

    `across` counts a row's values, not its pixels. `channels` has a (source, gain, bias) for each: as a tuple, its
    length is compiled in, which unrolls the innermost loop.
    """
    above, below, lower_shares = down
    left, right, right_shares = across
    for y in range(len(above)):
        upper, lower, share = rows[above[y]], rows[below[y]], lower_shares[y]
        for i in range(len(row)):
            row[i] = np.float32(upper[i]) * (np.float32(1) - share) + np.float32(lower[i]) * share
        for x in range(len(left)):
            before, after, right_share = left[x], right[x], right_shares[x]
            for channel in range(len(channels)):
                source, gain, bias = channels[channel]
                first = row[before + source]
                target[channel, y, x] = (first + (row[after + source] - first) * right_share) * gain + bias


@njit(nogil=True)
def sum_rows(
    rows: NDArray[np.uint8],
    firsts: NDArray[np.intp],
    weights: NDArray[np.int32],
    sums: NDArray[np.int32],
    target: NDArray[np.uint8],
) -> None:
    """Row y of `target` is the sum of `rows` from `firsts[y]` on, by `weights[y]`, rounded. `sums` is scratch."""
    for y in range(len(target)):
        for i in range(len(sums)):
            sums[i] = 1 << (WEIGHT_BITS - 1)
        for tap in range(weights.shape[1]):
            row, weight = rows[firsts[y] + tap], weights[y, tap]
            if weight:
                for i in range(len(sums)):
                    sums[i] += row[i] * weight
        for i in range(len(sums)):
            target[y, i] = min(sums[i] >> WEIGHT_BITS, 255)

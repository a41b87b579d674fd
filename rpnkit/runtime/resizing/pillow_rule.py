"""Pillow's antialiased bilinear resize of bytes, bit for bit, by matrix products that are faster than its loops.

Pillow sums bytes times weights of 22 bits, and rounds halves up. That needs 30 bits, and float32 has 24. So each
weight is cut into a coarse and a fine part, whose sums are both exact in any order.
"""

from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rpnkit.runtime.products import pieces

Bytes = NDArray[np.uint8]

_WEIGHT_STEP = 2.0**-22
_COARSE_STEP = 2.0**-15  # also the distance between neighbouring float32 values from 256 to 512
_LIFT = 256  # takes every coarse sum into that range
_MOST_SHRINKAGE = 100  # times; past it a fine sum would not be exact
_ROWS_A_BLOCK = 4


def resize(photo: Bytes, height: int, width: int) -> Bytes:
    """[H, W, C] to [height, width, C]."""
    old_height, old_width, channels = photo.shape
    if channels in (2, 4):  # Pillow takes the last for alpha, and weighs the others by it
        return _by_pillow(photo, height, width)
    if _is_unusual(old_height, old_width, height, width):
        return np.dstack([_by_pillow(plane, height, width) for plane in photo.transpose(2, 0, 1)])
    # One name for every step, so that each frees the one before: fresh memory costs as much as the arithmetic.
    pixels: Any = cv2.transpose(photo.reshape(old_height, -1))
    pixels = _resize_rows(pixels.reshape(old_width, -1), width)
    pixels = cv2.transpose(pixels.reshape(-1, old_height))
    return _resize_rows(pixels, height).reshape(height, width, channels)


def _is_unusual(old_height: int, old_width: int, height: int, width: int) -> bool:
    """Some versions of Pillow start a tall photo with its height, which changes the rounding."""
    is_tall = old_height - height > 2 * max(old_width - width, 0) or old_height > 100 * old_width
    return is_tall or max(old_height / height, old_width / width) > _MOST_SHRINKAGE


def _by_pillow(pixels: Bytes, height: int, width: int) -> Bytes:
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))


def _resize_rows(rows: Bytes, count: int) -> Bytes:
    """[old, N] to [count, N]."""
    starts, matrices = _blocks(len(rows), count)
    window = matrices.shape[2] - 1
    operands = np.ones((window + 1, rows.shape[1]), np.float32)  # the last row stays 1, for the constant terms
    sums = np.empty((2 * _ROWS_A_BLOCK, rows.shape[1]), np.float32)
    coarse, fine = np.split(sums, 2)
    resized = np.empty((len(starts), _ROWS_A_BLOCK, rows.shape[1]), np.uint8)
    parts = pieces(operands.T, sums.T)
    for start, matrix, block in zip(starts, matrices, resized, strict=True):
        operands[:window] = rows[start : start + window]
        for part, result in parts:
            np.matmul(part, matrix.T, out=result)
        coarse += fine  # this rounds the exact sum down to a coarse step
        cv2.convertScaleAbs(coarse, block, beta=_COARSE_STEP / 2 - _LIFT)  # the half step tips a tie upward
    return resized.reshape(-1, rows.shape[1])[:count]


@lru_cache(maxsize=16)
def _blocks(old: int, new: int) -> tuple[list[int], NDArray[np.float32]]:
    """Each block's first old row, and its matrix [2 * rows, window + 1]: the coarse parts, then the fine ones."""
    # 1. The old rows that each block reads. The last block repeats its last row.
    step, reach = old / new, max(old / new, 1)
    new_rows = np.arange(new + -new % _ROWS_A_BLOCK).clip(max=new - 1).reshape(-1, _ROWS_A_BLOCK, 1)
    centres = (new_rows + 0.5) * step
    first, stop = ((centres + side * reach + 0.5).astype(int).clip(0, old) for side in (-1, 1))
    window = (stop[:, -1] - first[:, 0]).max()
    old_rows = first[:, :1].clip(max=old - window) + np.arange(window)

    # 2. Pillow's weights: a triangle about each centre.
    heights = np.maximum(1 - abs((old_rows - centres + 0.5) * (1 / reach)), 0)
    weights = np.floor(heights / heights.sum(axis=2, keepdims=True) / _WEIGHT_STEP + 0.5) * _WEIGHT_STEP

    # 3. The fine sums lose just under half a coarse step, so that rounding to the nearest rounds down.
    fine = weights % _COARSE_STEP
    constant = np.ones_like(centres)
    parts = [[weights - fine, constant * _LIFT], [fine, constant * (_WEIGHT_STEP - _COARSE_STEP) / 2]]
    return old_rows[:, 0, 0].tolist(), np.block(parts).astype(np.float32)

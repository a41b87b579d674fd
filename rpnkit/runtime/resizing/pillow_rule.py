"""Pillow's antialiased bilinear resize of bytes, bit for bit. Both passes run down columns, which vectorises."""

from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rpnkit.runtime.resizing.loops import WEIGHT_BITS, as_rows, sum_rows

Bytes = NDArray[np.uint8]


def resize(photo: Bytes, height: int, width: int) -> Bytes:
    """[H, W, C] to [height, width, C]."""
    old_height, old_width, channels = photo.shape
    if channels in (2, 4):  # Pillow takes the last for alpha, and weighs the others by it
        return _by_pillow(photo, height, width)
    if _is_tall(old_height, old_width, height, width):
        return np.dstack([_by_pillow(plane, height, width) for plane in photo.transpose(2, 0, 1)])
    # One name for every step, so that each frees the one before: fresh memory costs as much as the arithmetic.
    pixels: Any = cv2.transpose(photo.reshape(old_height, -1))
    pixels = _resize_rows(as_rows(pixels, old_width), width)
    pixels = cv2.transpose(pixels.reshape(-1, old_height))
    return _resize_rows(as_rows(pixels, old_height), height).reshape(height, width, channels)


def _is_tall(old_height: int, old_width: int, height: int, width: int) -> bool:
    """Some versions of Pillow start a tall photo with its height, which changes the rounding."""
    return old_height - height > 2 * max(old_width - width, 0) or old_height > 100 * old_width


def _by_pillow(pixels: Bytes, height: int, width: int) -> Bytes:
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))


def _resize_rows(rows: Bytes, count: int) -> Bytes:
    """[old, N] to [count, N]."""
    resized = np.empty((count, rows.shape[1]), np.uint8)
    sum_rows(rows, *_weights(len(rows), count), np.empty(rows.shape[1], np.int32), resized)
    return resized


@lru_cache(maxsize=16)
def _weights(old: int, new: int) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """For each new row, the first old one that it reads, and the weights [new, window] from there."""
    step, reach = old / new, max(old / new, 1)
    centres = (np.arange(new)[:, None] + 0.5) * step
    first, stop = ((centres + side * reach + 0.5).astype(np.intp).clip(0, old) for side in (-1, 1))
    window = (stop - first).max()
    old_rows = first.clip(max=old - window) + np.arange(window)
    heights = np.maximum(1 - abs((old_rows - centres + 0.5) * (1 / reach)), 0)  # a triangle about each centre
    totals = heights.cumsum(axis=1)[:, -1:]  # in Pillow's order, which `sum` does not keep
    return old_rows[:, 0].copy(), (heights / totals * (1 << WEIGHT_BITS) + 0.5).astype(np.int32)

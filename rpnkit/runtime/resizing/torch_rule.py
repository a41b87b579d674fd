"""torch's bilinear resize with no antialiasing, and the normalising that goes with it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rpnkit.runtime.pixels import Pixels
from rpnkit.runtime.products import Floats, pieces

_ROWS_A_STRIP = 48  # so that a strip's floats stay in the cache
_COLUMNS_A_BLOCK = 24  # more would multiply more zeros, and fewer would take more calls


class Channel(NamedTuple):
    """One of the network's channels is the photo's channel `source`, times `gain`, plus `bias`."""

    source: int
    gain: float
    bias: float

    def normalise(self, rows: Pixels, output: Floats) -> None:
        """From `rows` [h, C, w] to `output` [h, w]."""
        plane = rows[:, self.source]
        cv2.addWeighted(plane, self.gain, plane, 0, self.bias, output, cv2.CV_32F)


def interpolate(photo: Pixels, target: Floats, channels: Sequence[Channel]) -> None:
    """From `photo` [H, W, C] to `target` [C, h, w]."""
    if photo.shape[:2] == target.shape[1:]:
        for top in range(0, len(photo), _ROWS_A_STRIP):
            _store(_planar_rows(photo[top : top + _ROWS_A_STRIP]), target[:, top:], channels)
    elif len(photo) < target.shape[1]:
        _enlarge(photo, target, channels)
    else:
        _shrink(photo, target, channels)


def _enlarge(photo: Pixels, target: Floats, channels: Sequence[Channel]) -> None:
    """OpenCV reads at torch's places if it is given torch's steps."""
    rows, plane = _planar_rows(photo), np.empty(photo.shape[:2], np.float32)
    fy, fx = (1 / float(np.float32(old / new)) for old, new in zip(photo.shape[:2], target.shape[1:], strict=True))
    used_ipp = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(False)  # for this thread only; Intel's routine works out its own places
    try:
        for channel, output in zip(channels, target, strict=True):
            channel.normalise(rows, plane)
            cv2.resize(plane, (0, 0), output, fx, fy)
    finally:
        cv2.ipp.setUseIPP(used_ipp)


def _shrink(photo: Pixels, target: Floats, channels: Sequence[Channel]) -> None:
    """Blend two old rows straight from their bytes, and then the columns by small matrix products.

    OpenCV would need the whole of a large photo in floats, and blends columns one value at a time.
    """
    (old_height, old_width, depth), (_, height, width) = photo.shape, target.shape
    taps = list(zip(*(part.tolist() for part in _taps(old_height, height)), strict=True))
    blended = np.zeros((_ROWS_A_STRIP, depth, old_width), np.float32)
    resized = np.empty((_ROWS_A_STRIP, depth, width), np.float32)
    wide, narrow = blended.reshape(-1, old_width), resized.reshape(-1, width)
    products = [
        (columns, weights, output)
        for old, weights, new in _column_blocks(old_width, width)
        for columns, output in pieces(wide[:, old], narrow[:, new])
    ]
    for top in range(0, height, _ROWS_A_STRIP):
        strip = taps[top : top + _ROWS_A_STRIP]
        first, last = strip[0][0], strip[-1][1]
        rows = _planar_rows(photo[first : last + 1])
        for row, (above, below, share) in zip(blended, strip, strict=False):
            cv2.addWeighted(rows[above - first], 1 - share, rows[below - first], share, 0, row, cv2.CV_32F)
        for columns, weights, output in products:
            np.matmul(columns, weights, out=output)
        _store(resized[: len(strip)], target[:, top:], channels)


def _store(rows: Pixels, target: Floats, channels: Sequence[Channel]) -> None:
    """Normalise `rows` [n, C, w] into the top n rows of `target`."""
    for channel, output in zip(channels, target[:, : len(rows)], strict=True):
        channel.normalise(rows, output)


def _planar_rows(pixels: Pixels) -> Pixels:
    """[H, W, C] to [H, C, W], several times as fast as NumPy."""
    height, width, depth = pixels.shape
    rows = np.empty((height, depth, width), pixels.dtype)
    cv2.split(pixels, list(rows.transpose(1, 0, 2)))
    return rows


def _taps(old: int, new: int) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    """For each new row, the old ones before and after it, and its share of the latter.

    These are torch's own places, from a step rounded to float32. Exact ones would be up to a twentieth of a grey level
    away, and that is enough to change a detection.
    """
    places = np.maximum((np.arange(new) + 0.5) * float(np.float32(old / new)) - 0.5, 0).astype(np.float32)
    before = places.astype(np.intp)
    return before, np.minimum(before + 1, old - 1), places - np.floor(places)


@lru_cache(maxsize=16)
def _column_blocks(old: int, new: int) -> list[tuple[slice, NDArray[np.float32], slice]]:
    """For each block of new columns: the old ones that it reads, their weights [old, new], and its own place."""
    before, after, share = _taps(old, new)
    blocks = []
    for start in range(0, new, _COLUMNS_A_BLOCK):
        block = slice(start, start + _COLUMNS_A_BLOCK)
        read = np.arange(before[start], after[block][-1] + 1)[:, None]
        weights = (read == before[block]) * (1 - share[block]) + (read == after[block]) * share[block]
        blocks.append((slice(before[start], before[start] + len(read)), weights, block))
    return blocks

"""torch's bilinear resize with no antialiasing, and the normalising that goes with it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rpnkit.runtime.pixels import Pixels

Floats = NDArray[np.float32]

_ROWS_A_STRIP = 48  # so that a strip's floats stay in the cache
_SMALL_PHOTO = 720  # its longer side. Up to here OpenCV is as quick as our loop, which takes a second to compile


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
    elif max(photo.shape[:2]) <= _SMALL_PHOTO:
        _by_opencv(photo, target, channels)
    else:
        _by_compiled_loop(photo, target, channels)


def _by_opencv(photo: Pixels, target: Floats, channels: Sequence[Channel]) -> None:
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


def _by_compiled_loop(photo: Pixels, target: Floats, channels: Sequence[Channel]) -> None:
    """OpenCV would need the whole of a large photo in floats, where this reads only the rows that it blends."""
    from rpnkit.runtime.resizing.loops import as_rows, blend

    (old_height, old_width, depth), (_, height, width) = photo.shape, target.shape
    left, right, shares = _taps(old_width, width)
    across = (left * np.uint32(depth), right * np.uint32(depth), shares)
    typed = tuple((np.uint32(source), np.float32(gain), np.float32(bias)) for source, gain, bias in channels)
    scratch = np.empty(old_width * depth, np.float32)
    blend(as_rows(photo, old_height), _taps(old_height, height), across, typed, scratch, target)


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


@lru_cache(maxsize=16)
def _taps(old: int, new: int) -> tuple[NDArray[np.uint32], NDArray[np.uint32], Floats]:
    """For each new row, the old ones before and after it, and its share of the latter.

    These are torch's own places, from a step rounded to float32. Exact ones would be up to a twentieth of a grey level
    away, and that is enough to change a detection.
    """
    places = np.maximum((np.arange(new) + 0.5) * float(np.float32(old / new)) - 0.5, 0).astype(np.float32)
    before = places.astype(np.uint32)
    return before, np.minimum(before + 1, old - 1), places - np.floor(places)

"""Resizing and normalising one photo, to the values that its framework gets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.runtime.pixels import Pixels, scale_of
from rpnkit.spec import PreprocessSpec


def resize_into(target: NDArray[np.float32], recipe: PreprocessSpec, photo: Pixels) -> None:
    """Write `photo` [H, W, C] to `target` [C, h, w], resized, normalised and in the recipe's channel order."""
    import cv2  # here, so that loading a post-processor does not pay for it

    size = height, width = target.shape[1:]
    if photo.shape[:2] != size and recipe.resize == "opencv-bilinear":
        photo = np.atleast_3d(cv2.resize(photo, (width, height), interpolation=cv2.INTER_LINEAR))
    elif photo.shape[:2] != size and recipe.resize == "pillow-bilinear" and photo.dtype == np.uint8:
        from PIL import Image

        parts = [photo] if 2 <= photo.shape[2] <= 4 else photo.transpose(2, 0, 1)
        photo = np.dstack([Image.fromarray(part).resize((width, height), Image.Resampling.BILINEAR) for part in parts])
    planes = np.empty((photo.shape[2], *photo.shape[:2]), photo.dtype)
    cv2.split(photo, list(planes))
    unresized = None if photo.shape[:2] == size else np.empty(photo.shape[:2], np.float32)
    for out, source, mean, std in zip(target, recipe.source_channels, recipe.mean, recipe.std, strict=True):
        plane, gain, bias = planes[source], scale_of(recipe, photo.dtype) / std, -mean / std
        cv2.addWeighted(plane, gain, plane, 0, bias, dst=out if unresized is None else unresized, dtype=cv2.CV_32F)
        if unresized is not None:
            _interpolate(unresized, out)


def _interpolate(plane: NDArray[Any], target: NDArray[np.float32]) -> None:
    """Resize bilinearly at the very coordinates that torch reads, which come from a step rounded to float32.

    Exact ones would be up to a twentieth of a grey level away, and that is enough to change a detection.
    """
    import cv2

    fy, fx = (1 / float(np.float32(old / new)) for old, new in zip(plane.shape, target.shape, strict=True))
    used_ipp = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(False)  # for this thread only; Intel's routine works out its own coordinates
    try:
        cv2.resize(plane, (0, 0), target, fx, fy)
    finally:
        cv2.ipp.setUseIPP(used_ipp)

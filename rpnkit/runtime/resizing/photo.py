"""From one photo to the values that its framework gives the network."""

import cv2
import numpy as np
from numpy.typing import NDArray

from rpnkit.runtime.pixels import Pixels, scale_of
from rpnkit.runtime.resizing import torch_rule
from rpnkit.spec import PreprocessSpec


def resize_into(target: NDArray[np.float32], recipe: PreprocessSpec, photo: Pixels) -> None:
    """Write `photo` [H, W, C] to `target` [C, h, w], resized, normalised and in the recipe's channel order."""
    _, height, width = target.shape
    if photo.shape[:2] != (height, width):
        if recipe.resize == "opencv-bilinear":
            photo = np.atleast_3d(cv2.resize(photo, (width, height), interpolation=cv2.INTER_LINEAR))
        elif recipe.resize == "pillow-bilinear" and photo.dtype == np.uint8:  # detectron2 leaves other types to torch
            from rpnkit.runtime.resizing import pillow_rule  # loads Numba

            photo = pillow_rule.resize(photo, height, width)
    scale = scale_of(recipe, photo.dtype)
    channels = zip(recipe.source_channels, recipe.mean, recipe.std, strict=True)
    torch_rule.interpolate(
        photo, target, [torch_rule.Channel(source, scale / std, -mean / std) for source, mean, std in channels]
    )

"""What the numbers in a photo's array mean to a model.

uint8 and uint16 run from black to white, unless the model takes raw values. Floats are what the framework's own
model is given: 0 to 1 for torchvision, and 0 to 255 for the others.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.spec import PreprocessSpec

Pixels = NDArray[Any]  # [H, W, C], colours in RGB order: uint8, uint16 or float32

WHITE_16 = 65535
DOUBTFUL_BELOW = 4096  # a 16-bit photo this dark is more likely 10- or 12-bit data
_FAR_FROM_THE_MEAN = 100  # times: a photo from 0 to 255 where 0 to 1 is meant, or the reverse


def takes_deep_pixels(recipe: PreprocessSpec) -> bool:
    """Whether more than 8 bits reach the network. A framework that resizes bytes also reads every file as bytes."""
    return recipe.raw_values or recipe.resize == "float-bilinear"


def checked_photo(recipe: PreprocessSpec, photo: Any, subject: str) -> Pixels:
    """`photo` as [H, W, C], in a type that the model's framework resizes."""
    given = np.asarray(photo)
    photo = given[..., None] if given.ndim == 2 and recipe.channels == 1 else given
    is_float, is_unsigned = photo.dtype.kind == "f", photo.dtype.kind == "u" and photo.itemsize <= 2
    if photo.ndim != 3 or photo.shape[2] != recipe.channels or not (is_float or is_unsigned):
        raise InputError(
            f"{subject} is {given.dtype} {list(given.shape)}, but must be [H, W, {recipe.channels}] of uint8, uint16 "
            "or floats. Pass a list of such arrays; rpnkit.runtime.photos.read_photo reads one from a file."
        )
    if photo.dtype == np.uint8 or not photo.size:
        return photo
    if is_float:
        photo = photo.astype(np.float32, copy=False)
        _check_range(recipe, photo, subject)
        return photo
    if not recipe.raw_values and 0 < photo.max() < DOUBTFUL_BELOW:
        raise InputError(
            f"{subject} is uint16, where white is {WHITE_16:,}, but reaches only {photo.max():,}. If it uses fewer "
            f"bits, scale it up. If it is that dark, pass it as floats from 0 to {255 * recipe.pixel_scale:g}."
        )
    return photo.astype(np.uint16, copy=False) if takes_deep_pixels(recipe) else _as_bytes(recipe, photo)


def scale_of(recipe: PreprocessSpec, dtype: np.dtype[Any]) -> float:
    """What takes values of that type to the units of the recipe's mean."""
    if dtype.kind == "f":
        return 1.0
    return recipe.pixel_scale * (1 if dtype == np.uint8 or recipe.raw_values else 255 / WHITE_16)


def framework_pixels(recipe: PreprocessSpec, photo: Pixels) -> NDArray[np.float32]:
    """The photo in the units that the framework's own model takes."""
    return photo.astype(np.float32) / np.float32(1 / scale_of(recipe, photo.dtype))


def as_rgb8(recipe: PreprocessSpec | None, photo: Pixels) -> NDArray[np.uint8]:
    """[H, W, 3] for a person to look at: the first three channels, or else the first one in grey."""
    photo = np.atleast_3d(photo)
    shown = photo[..., :3] if photo.shape[2] >= 3 else photo[..., :1].repeat(3, axis=2)
    if shown.dtype == np.uint8:
        return np.ascontiguousarray(shown)
    if recipe and not recipe.raw_values:
        return _as_bytes(recipe, shown)
    above_darkest = shown.astype(np.float32) - shown.min()  # raw values have no white
    return np.rint(above_darkest * (255 / (above_darkest.max() or 1))).astype(np.uint8)


def _as_bytes(recipe: PreprocessSpec, photo: Pixels) -> NDArray[np.uint8]:
    if photo.dtype.kind == "u":
        return (photo >> 8).astype(np.uint8)  # as Pillow and OpenCV read a 16-bit file
    return np.rint(photo / recipe.pixel_scale).clip(0, 255).astype(np.uint8)


def _check_range(recipe: PreprocessSpec, photo: Pixels, subject: str) -> None:
    """Floats have no white of their own. But a mean that belongs to an 8-bit photo shows which range is meant."""
    lowest, highest = float(photo.min()), float(photo.max())
    if not np.isfinite([lowest, highest]).all():
        raise InputError(f"{subject} holds NaN or Inf. Replace those values, as with numpy.nan_to_num.")
    white = 255 * recipe.pixel_scale
    if recipe.raw_values or not all(white / 10 < mean < white for mean in recipe.mean):
        return
    if highest > max(recipe.mean) * _FAR_FROM_THE_MEAN or 0 < highest <= 1 < white / _FAR_FROM_THE_MEAN:
        raise InputError(
            f"{subject} holds floats from {lowest:g} to {highest:g}, but this model takes floats from 0 to {white:g}. "
            "Scale it to that range, or pass it as uint8."
        )

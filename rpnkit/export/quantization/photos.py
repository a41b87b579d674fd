"""The photos that calibrate INT8, and the checks of the options that go with them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.runtime.backends.onnx_runner import check_available
from rpnkit.runtime.photos import find_photos, read_photo
from rpnkit.runtime.pixels import Pixels
from rpnkit.runtime.preprocessing import preprocess
from rpnkit.spec import ModelSpec

Calibration = StrPath | Iterable[StrPath | Pixels]  # photos' files, folders of them, or RGB uint8 arrays
Photo = Callable[..., Pixels] | Pixels  # a file is read each time that it is needed, so that many take no memory

MOST_PHOTOS = 128  # each is run about ten times


def calibration_photos(
    precision: str, calibration: Calibration | None, min_agreement: float | None, bit_depth: int | None = None
) -> list[Photo]:
    """Check INT8's options, so that a fault shows before tracing. Of many photos, an even spread is kept."""
    if precision != "int8":
        if calibration is not None or min_agreement is not None:
            raise InputError(
                f"--calibration and --min-agreement are for INT8, but the precision is {precision}. "
                "Add --precision int8, or leave them out."
            )
        return []
    if min_agreement is not None and not _is_share(min_agreement):
        raise InputError(f"--min-agreement is {min_agreement!r}, but must be a share from 0 to 1, such as 0.95.")
    given = (
        [calibration] if isinstance(calibration, str | os.PathLike) else [] if calibration is None else [*calibration]
    )
    if not given:
        raise InputError("INT8 is calibrated on photos like those that the model will see. Give --calibration PATH.")
    check_available(None)

    paths = [item for item in given if isinstance(item, str | os.PathLike)]
    photos: list[Photo] = [partial(read_photo, photo.path, bit_depth) for photo in find_photos(paths)] if paths else []
    photos += [np.asarray(item) for item in given if not isinstance(item, str | os.PathLike)]
    photos = [photos[index] for index in np.linspace(0, len(photos) - 1, min(len(photos), MOST_PHOTOS), dtype=int)]
    for photo in photos:
        _pixels(photo, None)
    return photos


def network_inputs(spec: ModelSpec, photos: Sequence[Photo]) -> Iterator[dict[str, NDArray[Any]]]:
    """The `images` and `image_sizes` of each photo."""
    for photo in photos:
        yield preprocess(spec, [_pixels(photo, spec)])[0].inputs


def _pixels(photo: Photo, spec: ModelSpec | None) -> Pixels:
    return photo(spec=spec) if callable(photo) else photo


def _is_share(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1

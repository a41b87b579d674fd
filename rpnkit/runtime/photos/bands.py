"""The TIFFs of microscopes and satellites, which have more bands, or other types, than Pillow reads."""

from typing import BinaryIO

import numpy as np

from rpnkit.errors import InputError
from rpnkit.runtime.photos.depth import Samples, stated_tiff_white
from rpnkit.runtime.pixels import WHITE_16
from rpnkit.runtime.preprocessing import check_image_size

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_tiff(file: BinaryIO) -> bool:
    file.seek(0)
    return file.read(4) in _TIFF_STARTS


def read_bands(file: BinaryIO, channels: int) -> Samples:
    """A TIFF that has that many bands: interleaved, in planes or as pages."""
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file, name="photo") as tiff:
        series, page = tiff.series[0], tiff.pages.first
        is_plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        if not is_plain or page.tags.valueof("Orientation", 1) != 1:
            raise InputError("its bands are stored turned, inverted or in another colour space. Save them plainly.")
        shape = series.shape if series.ndim > 2 else (*series.shape, 1)
        axis = series.axes.index("S") if "S" in series.axes else 2 if shape[-1] == channels or series.ndim == 2 else 0
        if len(shape) != 3:
            raise InputError(f"it holds an array of {list(shape)}, which is more than one photo. Save each by itself.")
        is_grey_for_rgb = (shape[axis], channels) == (1, 3)
        check_channels(channels if is_grey_for_rgb else shape[axis], channels)
        check_image_size("it", *np.delete(shape, axis).tolist())
        values = np.moveaxis(series.asarray().reshape(shape), axis, 2)
        if is_grey_for_rgb:
            values = values.repeat(channels, axis=2)
        stated = stated_tiff_white({tag.code: tag.value for tag in page.tags.values()})
        return Samples(values, min(2**page.bitspersample - 1, WHITE_16), stated)


def check_channels(found: int, wanted: int) -> None:
    if found != wanted:
        raise InputError(
            f"it has {found} channel(s), but the model takes {wanted}. Give a TIFF or PNG with just those channels."
        )

"""From a photo's file to the pixels that a model takes."""

import os
import re
import struct
import threading
import warnings
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.runtime.faults import may_pass
from rpnkit.runtime.photos import bands, depth
from rpnkit.runtime.photos.finding import FORMATS
from rpnkit.runtime.pixels import Pixels, takes_deep_pixels
from rpnkit.runtime.preprocessing import check_image_size
from rpnkit.spec import ModelSpec, limits

_MODES = {1: "L", 3: "RGB"}  # any photo can be converted to these; other channels must be in the file
_LUMA = (0.299, 0.587, 0.114)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# libjpeg's reports of lost picture data. Its others, such as a webcam's few spare bytes, harm no pixel.
_JPEG_DAMAGE = re.compile(r"premature end|bad \w+ code|instead of RST|progression|\d{3} extraneous", re.IGNORECASE)
_JPEG_READ_AHEAD = 16  # bytes that libjpeg may take past the picture's last, and so not count as spare
_WARNING_FILTERS = threading.Lock()  # they belong to the whole process


def read_photo(
    source: StrPath | BinaryIO, bit_depth: int | None = None, *, name: str | None = None, spec: ModelSpec | None = None
) -> Pixels:
    """[H, W, 3] RGB uint8, upright by its EXIF tag. Alpha and colour profiles are ignored, as the frameworks do.

    An `InputError` means that the photo is at fault. A fault of the machine, such as `MemoryError`, comes as it is.

    Args:
        bit_depth: how many bits of a 16-bit photo are used. None is what the file states.
        name: what to call an open file in a message.
        spec: read it as this model takes it instead: with its channels, as floats where it uses over 8 bits, and not
            turned if its config says so.
    """
    depth.check_bit_depth(bit_depth)
    shown = source if isinstance(source, str | os.PathLike) else name or "the photo"
    try:
        with open_photo(source) if isinstance(source, str | os.PathLike) else nullcontext(source) as file:
            return _decode(file, bit_depth, spec)
    except Image.UnidentifiedImageError as error:
        raise InputError(
            f"Cannot read {shown}: it is damaged, or not one of {', '.join(FORMATS)} in a usual form. Save it as PNG."
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(f"Cannot read {shown}: it is past the limit of {limits.MAX_PIXELS:,} pixels.") from error
    except Exception as error:  # on a damaged file the decoders raise OSError, SyntaxError, ValueError and more
        if may_pass(error):
            raise
        raise InputError(f"Cannot read {shown}: {error}") from error


def open_photo(path: StrPath) -> BinaryIO:
    """Open an ordinary file. A pipe with a photo's name would block for ever."""
    if not Path(path).is_file():
        raise InputError("it is missing, or not an ordinary file.")
    return Path(path).open("rb")


def _decode(file: BinaryIO, bit_depth: int | None, spec: ModelSpec | None) -> Pixels:
    channels = spec.preprocess.channels if spec and spec.preprocess else 3
    upright = spec.preprocess.upright if spec and spec.preprocess else True
    try:
        image = _open(file)
    except Image.UnidentifiedImageError:
        if not bands.is_tiff(file):
            raise
        return _for_model(bands.read_bands(file, channels), bit_depth, spec)
    with image:
        if image.format in ("JPEG", "MPO"):
            _check_jpeg(file)
        is_deep = depth.is_deep(image, file)
        lacks_bands = channels not in _MODES and len(image.getbands()) != channels
        if image.format == "TIFF" and (lacks_bands or (is_deep and depth.has_separate_planes(image))):
            return _for_model(bands.read_bands(file, channels), bit_depth, spec)
        if not is_deep:
            return _from_eight_bits(image, channels, upright)
        samples = depth.deep_samples(image, file)
        pixels = _for_model(replace(samples, values=_with_channels(samples.values, channels)), bit_depth, spec)
        if upright and (turn := _turn(image)) is not None:
            planes = [Image.fromarray(plane).transpose(turn) for plane in pixels.transpose(2, 0, 1)]
            pixels = np.dstack([np.asarray(plane) for plane in planes])
        return pixels if pixels.shape[2] == channels else pixels.repeat(channels, axis=2)


def _from_eight_bits(image: Image.Image, channels: int, upright: bool) -> Pixels:
    image.load()
    if upright and (turn := _turn(image)) is not None:
        image = image.transpose(turn)
    image.info.pop("transparency", None)
    if (mode := _MODES.get(channels, image.mode)) != image.mode:
        image = image.convert(mode)
    bands.check_channels(len(image.getbands()), channels)
    return np.atleast_3d(np.array(image))


def _with_channels(values: Pixels, channels: int) -> Pixels:
    """As Pillow converts a photo of 8 bits, but that grey stays one channel."""
    if channels not in _MODES:
        bands.check_channels(values.shape[2], channels)
        return values
    if values.shape[2] < 3:
        return values[..., :1]
    return values[..., :3] if channels == 3 else np.rint(values[..., :3] @ _LUMA).astype(values.dtype)[..., None]


def _for_model(samples: depth.Samples, bit_depth: int | None, spec: ModelSpec | None) -> Pixels:
    """With all of their depth if the model's framework would keep it, and otherwise in 8 bits."""
    recipe = spec.preprocess if spec and not spec.end_to_end else None
    if samples.values.dtype == np.uint8:
        return samples.values
    if recipe and (recipe.raw_values or (takes_deep_pixels(recipe) and samples.values.dtype.kind == "f")):
        return samples.values.astype(np.uint16 if np.can_cast(samples.values.dtype, np.uint16) else np.float32)
    if recipe and takes_deep_pixels(recipe):
        return samples.scaled(bit_depth, 255 * recipe.pixel_scale)
    return samples.in_eight_bits(bit_depth)


def _open(file: BinaryIO) -> Image.Image:
    """Our limit on the size replaces Pillow's, which warns of an attack on photos that are within ours."""
    Image.init()
    with _WARNING_FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        # Only these decoders see the file: some of Pillow's others start programs.
        image = Image.open(file, formats=[known for known in FORMATS if known in Image.OPEN])
        check_image_size("it", image.height, image.width)
        if image.format == "TIFF" and image.height * image.width > (Image.MAX_IMAGE_PIXELS or limits.MAX_PIXELS):
            image.load()  # which would warn again
    return image


def _check_jpeg(file: BinaryIO) -> None:
    """Pillow hides libjpeg's reports, and fills in what is missing. So decode a thumbnail with one that raises."""
    import simplejpeg

    file.seek(0)
    content = file.read()
    try:
        colorspace = "CMYK" if simplejpeg.decode_jpeg_header(content)[2] in ("CMYK", "YCCK") else "GRAY"
        simplejpeg.decode_jpeg(content, colorspace, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if _JPEG_DAMAGE.search(str(error)) and not _is_padding(content, str(error)):
            raise InputError(f"it is damaged or truncated ({error}). Copy it again from its source.") from error


def _is_padding(content: bytes, report: str) -> bool:
    """Whether the spare bytes are zeros after the whole picture, with which cameras fill a block."""
    spare = re.search(r"(\d+) extraneous bytes before marker 0xd9", report)
    before_the_end = content[: content.rfind(b"\xff\xd9")]
    zeros = len(before_the_end) - len(before_the_end.rstrip(b"\0"))
    return spare is not None and 0 <= zeros - int(spare[1]) <= _JPEG_READ_AHEAD


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also writes the tags back, and so fails on any odd one that a camera left."""
    if image.format == "TIFF":  # its decoders turn it themselves
        return None
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # a viewer shows such a photo as it is stored
        return None

"""Photos of more than 8 bits a channel. Which value is white comes from the file or the user, never from a guess."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION

from rpnkit.errors import InputError
from rpnkit.runtime.pixels import DOUBTFUL_BELOW, WHITE_16

_MAX_SAMPLE_VALUE, _SMAX_SAMPLE_VALUE = 281, 341  # TIFF tags
_WHITE_IS_ZERO, _SEPARATE_PLANES = 0, 2  # values of TIFF tags
_JPEG2000_START = b"\xff\x4f\xff\x51"


def check_bit_depth(bit_depth: int | None) -> None:
    if bit_depth is not None and bit_depth not in range(1, 17):
        raise InputError(f"The bit depth is {bit_depth!r}, but must be a whole number from 1 to 16.")


def is_deep(image: Image.Image, file: BinaryIO) -> bool:
    """Pillow's mode does not tell: it cuts colour to the top 8 bits, which leaves 12-bit data near black."""
    if image.mode[0] in "IF":
        return True
    return image.mode in ("RGB", "RGBA", "LA") and _stored_white(image, file) > 255


@dataclass(frozen=True)
class Samples:
    """A file's values as they are stored, and what it says of them."""

    values: NDArray[Any]  # [H, W, C]
    stored_white: int  # the largest value that a sample can hold
    stated_white: int | None = None  # the largest in use
    may_be_scaled_up: bool = False
    is_inverted: bool = False

    def scaled(self, bit_depth: int | None, white: float) -> NDArray[np.float32]:
        """From 0 for black to `white`."""
        levels = self.values.astype(np.float32) / np.float32(self._white(bit_depth) / white)
        return np.float32(white) - levels if self.is_inverted else levels

    def in_eight_bits(self, bit_depth: int | None) -> NDArray[np.uint8]:
        """The top 8 of the bits in use, as Pillow and OpenCV take them. Any other range is scaled."""
        white = self._white(bit_depth)
        if white < 255 or (white + 1).bit_count() != 1:
            return np.rint(self.scaled(bit_depth, 255)).astype(np.uint8)
        levels = (self.values >> white.bit_length() - 8).astype(np.uint8)
        return 255 - levels if self.is_inverted else levels

    def _white(self, bit_depth: int | None) -> int:
        lowest, highest = self.values.min(), self.values.max()
        if self.values.dtype.kind == "f":
            white = 1
        elif bit_depth is not None:
            white = 2**bit_depth - 1
        else:
            white = self.stated_white or self.stored_white
            if not self.stated_white and white == WHITE_16 and 0 < highest < DOUBTFUL_BELOW:
                raise InputError(
                    f"its 16-bit values reach only {highest:,}, and it does not state how many bits are used. Give "
                    "that with --bit-depth (bit_depth= in Python): 10 or 12 for such a sensor, 16 for a dark photo."
                )
        if self.may_be_scaled_up and white == self.stated_white and highest > white:
            white = WHITE_16
        if not 0 <= lowest <= highest <= white:
            remedy = "Give a larger --bit-depth." if 0 <= lowest <= highest <= WHITE_16 and white > 1 else ""
            raise InputError(
                f"its values run from {lowest:g} to {highest:g}, but must be from 0 to {white}. "
                + (remedy or "Save it with 8 or 16 unsigned bits a channel.")
            )
        return white


def deep_samples(image: Image.Image, file: BinaryIO) -> Samples:
    """Those of a photo that `is_deep`, with its alpha."""
    return Samples(
        stored_white=_stored_white(image, file),
        stated_white=_significant_white(image, file),
        values=np.atleast_3d(_values(image, file)),
        may_be_scaled_up=image.format == "PNG",  # as its standard has it; many cameras leave the bits at the bottom
        is_inverted=_tiff_tag(image, PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO,
    )


def stated_tiff_white(tags: Mapping[int, Any]) -> int | None:
    """Writers also put the tag's default there, or this photo's own brightest value. Neither is a depth."""
    largest = _first(tags.get(_SMAX_SAMPLE_VALUE) or tags.get(_MAX_SAMPLE_VALUE))
    return largest if largest in [2**bits - 1 for bits in range(8, 16)] else None


def _stored_white(image: Image.Image, file: BinaryIO) -> int:
    """The largest value that the file's samples can hold, up to 16 bits."""
    match image.format:
        case "PNG":
            bits = _png_chunk(file, b"IHDR")[8]
        case "TIFF":
            bits = _tiff_tag(image, BITSPERSAMPLE) or 1
        case "JPEG2000":
            bits = _jpeg2000_precision(file)
        case "PPM":
            arguments = image.tile[0][3]  # type: ignore[attr-defined]
            return arguments[-1] if isinstance(arguments, tuple) else WHITE_16 if image.mode == "I" else 255
        case _:  # 8 bits, or AVIF, whose decoder scales by the depth that the file states
            bits = 8
    return min(2**bits - 1, WHITE_16)


def _significant_white(image: Image.Image, file: BinaryIO) -> int | None:
    """The largest value in use, where the file states one."""
    if image.format == "PNG":
        has_colour = _png_chunk(file, b"IHDR")[9] & 2
        bits = max(_png_chunk(file, b"sBIT")[: 3 if has_colour else 1], default=0)
        return 2**bits - 1 if 1 <= bits <= 16 else None
    return stated_tiff_white(getattr(image, "tag_v2", {}))


def _values(image: Image.Image, file: BinaryIO) -> NDArray[Any]:
    if image.mode == "F" or (image.mode[0] == "I" and image.format in ("PNG", "TIFF")):
        return np.asarray(image)
    import cv2

    file.seek(0)
    values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise InputError("it is damaged or truncated. Copy it again from its source.")
    return values if values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]]


def has_separate_planes(image: Image.Image) -> bool:
    """OpenCV misreads such a TIFF."""
    return len(image.getbands()) > 1 and _tiff_tag(image, PLANAR_CONFIGURATION) == _SEPARATE_PLANES


def _tiff_tag(image: Image.Image, tag: int) -> int | None:
    return _first(getattr(image, "tag_v2", {}).get(tag))


def _first(value: Any) -> Any:
    """A tag's value, or its first channel's."""
    return value[0] if isinstance(value, tuple) else value


def _png_chunk(file: BinaryIO, wanted: bytes) -> bytes:
    """The start of that chunk if it comes before the pixels, or else nothing."""
    file.seek(8)
    while True:
        length, kind = struct.unpack(">I4s", file.read(8))
        if kind == wanted:
            return file.read(min(length, 16))
        if kind == b"IDAT":
            return b""
        file.seek(length + 4, 1)


def _jpeg2000_precision(file: BinaryIO) -> int:
    """The first channel's bits, from the SIZ segment that opens the code stream."""
    file.seek(0)
    content = file.read()
    return (content[content.index(_JPEG2000_START) + 42] & 0x7F) + 1

"""Finding photos, and reading each as the plain RGB picture that a person sees."""

import io
import os
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.runtime.preprocessing import Pixels, check_image_size

_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "JPEG2000": (".jp2",),
    "AVIF": (".avif",),
}
# A phone's HEIC cannot be read, but is listed so that it is named rather than passed over.
_SUFFIXES = {".heic", ".heif"}.union(*_FORMATS.values())
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, slots=True)
class Photo:
    path: Path | BinaryIO
    name: str  # for results: the path below the folder that was given, different for each photo


def is_photo(name: StrPath) -> bool:
    """Whether a file in a folder counts as a photo. Hidden ones, such as macOS's `._NAME.jpg`, do not."""
    path = PurePath(name)
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")


def find_photos(paths: Iterable[StrPath]) -> list[Photo]:
    """The given files, and the photos in the given folders and below, sorted within each. None comes twice."""
    given = [Path(path) for path in paths]
    found: dict[str, Photo] = {}
    for path in given:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give photos, or folders of them.")
        root = path if path.is_dir() else path.parent
        for file in _walk(path, set()) if path.is_dir() else [path]:
            if not (file.name.startswith("._") or file.name in ("Thumbs.db", ".DS_Store")):  # as a shell's * gives
                found.setdefault(os.path.abspath(file), Photo(file, file.relative_to(root).as_posix()))  # noqa: PTH100
    if not found:
        raise InputError(f"There are no photos in {', '.join(map(str, given[:5]))}. Give {', '.join(_FORMATS)} files.")
    if max(Counter(photo.name for photo in found.values()).values()) == 1:
        return list(found.values())
    common = os.path.commonpath(list(found))
    return [Photo(photo.path, Path(key).relative_to(common).as_posix()) for key, photo in found.items()]


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Links to folders are followed, since data sets are often put together from them, but each only once."""
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            if is_photo(path):
                yield path
        elif not path.name.startswith(".") and path.resolve() not in visited:
            yield from _walk(path, visited)


def read_photo(source: StrPath | BinaryIO, bit_depth: int | None = None, *, name: str | None = None) -> Pixels:
    """[H, W, 3] RGB uint8, upright by its EXIF tag, and laid on white where it is transparent.

    An `InputError` names the path, or else `name`.
    """
    shown = source if isinstance(source, str | os.PathLike) else name or "the photo"
    if isinstance(source, str | os.PathLike) and not Path(source).is_file():
        raise InputError(f"Cannot read {shown}: it is missing, or not an ordinary file.")
    Image.init()
    try:
        # Only these decoders see the file: some of Pillow's others start programs.
        with Image.open(source, formats=[known for known in _FORMATS if known in Image.OPEN]) as image:
            check_image_size("it", image.height, image.width)
            return _as_rgb(_upright(image), bit_depth)
    except Image.UnidentifiedImageError as error:
        raise InputError(f"Cannot read {shown}: it is damaged, or not one of {', '.join(_FORMATS)}.") from error
    except Exception as error:  # on a damaged file the decoders raise OSError, SyntaxError, ValueError and more
        raise InputError(f"Cannot read {shown}: {error}") from error


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the tags back, and so fails on any odd one that a camera left."""
    image.load()  # which turns a TIFF by itself, and drops its tag
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # a viewer shows such a photo as it is stored
        return image
    return image if turn is None else image.transpose(turn)


def _as_rgb(image: Image.Image, bit_depth: int | None) -> Pixels:
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        values, white = np.asarray(image), 1 if image.mode == "F" else 2 ** (bit_depth or 16) - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not all from 0 to {white}. Save it with 8 or 16 bits a channel.")
        image = Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))

"""Finding the photos among files and folders."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import BinaryIO

from rpnkit.errors import InputError
from rpnkit.files import StrPath

FORMATS = {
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
_SUFFIXES = {".heic", ".heif"}.union(*FORMATS.values())


@dataclass(frozen=True, slots=True)
class Photo:
    path: Path | BinaryIO
    name: str  # for results: the path below the folder that was given, different for each photo
    image_id: int | str | None = None  # for results, where the name alone does not settle it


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
        raise InputError(f"There are no photos in {', '.join(map(str, given[:5]))}. Give {', '.join(FORMATS)} files.")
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

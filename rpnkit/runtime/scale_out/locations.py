"""A job's photos, on any file system that Ray reads."""

import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pyarrow import ArrowException, fs

from rpnkit.errors import InputError
from rpnkit.runtime.jobs.pipeline import RETRY_PAUSES
from rpnkit.runtime.jobs.results import image_ids
from rpnkit.runtime.photos import find_photos, is_photo
from rpnkit.runtime.photos.reading import open_photo


class Fetched(NamedTuple):
    """A photo's bytes, or why there are none."""

    content: bytes
    error: str | None = None

    def digest(self) -> bytes:
        return hashlib.sha256(self.content).digest()


class Located(NamedTuple):
    """A photo; with no file system it is an ordinary file."""

    name: str
    path: str
    system: fs.FileSystem | None = None
    image_id: int | str | None = None

    def fetch(self) -> Fetched:
        """A failure of the disk or the network is tried again, and raised if it lasts."""
        for pause in RETRY_PAUSES:
            try:
                return self._fetch_once()
            except (OSError, MemoryError):
                time.sleep(pause)
        return self._fetch_once()

    def _fetch_once(self) -> Fetched:
        try:
            with self.system.open_input_stream(self.path, None) if self.system else open_photo(self.path) as stream:
                return Fetched(stream.read())
        except (FileNotFoundError, PermissionError, InputError) as error:
            return Fetched(b"", f"Cannot read {self.name}: {error}")


def resolve(path: str) -> tuple[fs.FileSystem, str]:
    """A path or URI as Ray Data's own readers take it."""
    if "://" not in path:
        return fs.LocalFileSystem(), Path(path).absolute().as_posix()
    from ray.data.datasource.path_util import _resolve_paths_and_filesystem

    try:
        (inner,), system = _resolve_paths_and_filesystem(path)
    except (ValueError, OSError, ImportError, ArrowException) as error:
        raise InputError(f"Cannot open {path}: {error}") from error
    return system, inner


def list_photos(paths: Sequence[str]) -> list[Located]:
    """The photos at local paths as `find_photos` names and orders them, then those at URIs likewise."""
    local = [path for path in paths if "://" not in path]
    found = [Located(p.name, os.path.abspath(str(p.path))) for p in (find_photos(local) if local else ())]  # noqa: PTH100
    for uri in (path for path in paths if path not in local):
        found += _list_uri(uri)
    found = list({photo.path: photo for photo in found}.values())
    if len({photo.name for photo in found}) < len(found):
        found = [photo._replace(name=photo.path.lstrip("/")) for photo in found]
    ids = image_ids([photo.name for photo in found])
    return [photo._replace(image_id=image_id) for photo, image_id in zip(found, ids, strict=True)]


def _list_uri(uri: str) -> list[Located]:
    system, root = resolve(uri)
    kind = system.get_file_info(root).type
    if kind == fs.FileType.NotFound:
        raise InputError(f"{uri} does not exist. Give photos, or folders of them.")
    if kind == fs.FileType.File:
        return [Located(PurePosixPath(root).name, root, system)]
    files = (info.path for info in system.get_file_info(fs.FileSelector(root, recursive=True)) if info.is_file)
    below = sorted((PurePosixPath(path).relative_to(root).parts, path) for path in files if is_photo(path))
    found = [Located("/".join(parts), path, system) for parts, path in below if all(p[0] != "." for p in parts)]
    if not found:
        raise InputError(f"There are no photos in {uri}.")
    return found

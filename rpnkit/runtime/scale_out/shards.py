"""A job's photos in fixed shards, and the folder of their results, on any file system that Ray reads."""

import hashlib
import io
import json
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import ClassVar, NamedTuple

from pyarrow import ArrowException, fs

from rpnkit.errors import InputError, RequirementError
from rpnkit.runtime.formats.onnx_file import parse_json
from rpnkit.runtime.photos import Photo, find_photos, is_photo
from rpnkit.spec.record import FormatVersion, Record

_LARGEST_SHARD = 500  # photos: what a lost worker repeats
_FEWEST_SHARDS = 64  # so that a small job still spreads
_MOST_ATTEMPTS = 5  # Ray itself would retry for ever a shard that kills every worker
_MANIFEST, _SCRATCH = "_job", ".partial-"


class Located(NamedTuple):
    """A photo; with no file system it is an ordinary file."""

    name: str
    path: str
    system: fs.FileSystem | None = None

    def open(self) -> Photo:
        if self.system is None:
            return Photo(Path(self.path), self.name)
        with self.system.open_input_stream(self.path, compression=None) as stream:
            return Photo(io.BytesIO(stream.read()), self.name)


class _Manifest(Record):
    """What a job's shards depend on. A job resumes only if all of it is the same."""

    title: ClassVar[str] = "job record"

    format_version: FormatVersion = 1
    model_sha256: str
    photos: int
    names_sha256: str
    shard_size: int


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
    return found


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


@dataclass(frozen=True)
class ShardFolder:
    """`part-N.json` appears whole, and last, so it marks shard N as finished. `part-N.errors` names its bad photos."""

    system: fs.FileSystem
    root: str

    def start(self, model_sha256: str, photos: Sequence[Located]) -> list[Sequence[Located]]:
        """Record the job, or check that the folder holds this very job. Returns all of its shards."""
        size = max(1, min(_LARGEST_SHARD, len(photos) // _FEWEST_SHARDS))
        names = hashlib.sha256(json.dumps([photo.name for photo in photos]).encode()).hexdigest()
        job = _Manifest(model_sha256=model_sha256, photos=len(photos), names_sha256=names, shard_size=size)
        if self.system.get_file_info(self.root).is_file:
            raise InputError(f"{self.root} is a file, but with --ray the output is a folder of shards.")
        self.system.create_dir(self.root)
        present = self._names()
        if _MANIFEST in present:
            earlier = _Manifest.from_dict(parse_json(self._read(_MANIFEST), f"{self.root}/{_MANIFEST}"))
            if earlier != job:
                what = "another model" if earlier.model_sha256 != model_sha256 else f"{earlier.photos:,} other photos"
                raise InputError(f"{self.root} holds the results of {what}. Give another folder, or remove that one.")
        elif any(name.startswith("part-") for name in present):
            raise InputError(f"{self.root} holds part-* files of an unknown job. Give another folder.")
        else:
            self._write(_MANIFEST, job.model_dump_json().encode())
        self.remove_scratch()
        return [photos[start : start + size] for start in range(0, len(photos), size)]

    def unfinished(self, count: int) -> list[int]:
        present = self._names()
        return [index for index in range(count) if f"{_stem(index)}.json" not in present]

    def begin(self, index: int) -> None:
        """Count an attempt at a shard, in a scratch file, and raise if too many have died."""
        name = f"{_SCRATCH}attempts-{index}"
        attempts = int(self._read(name)) if self._has(name) else 0
        if attempts == _MOST_ATTEMPTS:
            raise RequirementError(
                f"{attempts} workers died on {_stem(index)}, as when memory runs out. "
                "Run this again to resume, with a lower --batch-size or more memory."
            )
        self._write(name, b"%d" % (attempts + 1))

    def finish(self, index: int, results: bytes, errors: list[str]) -> None:
        """Store a shard. A second attempt replaces the first, so none is ever there twice."""
        name = f"{_stem(index)}.errors"
        if errors:
            self._write(name, json.dumps(errors, indent=0).encode())
        elif self._has(name):
            self.system.delete_file(f"{self.root}/{name}")
        self._write(f"{_stem(index)}.json", results)

    def errors(self) -> list[str]:
        names = sorted(name for name in self._names() if name.startswith("part-") and name.endswith(".errors"))
        return [error for name in names for error in parse_json(self._read(name), f"{self.root}/{name}")]

    def remove_scratch(self) -> None:
        """The counts of attempts, and what workers were writing when they were killed."""
        for name in self._names():
            if name.startswith(_SCRATCH):
                self.system.delete_file(f"{self.root}/{name}")

    def _names(self) -> set[str]:
        return {info.base_name for info in self.system.get_file_info(fs.FileSelector(self.root, allow_not_found=True))}

    def _has(self, name: str) -> bool:
        return self.system.get_file_info(f"{self.root}/{name}").is_file

    def _read(self, name: str) -> bytes:
        with self.system.open_input_stream(f"{self.root}/{name}") as stream:
            return stream.read()

    def _write(self, name: str, content: bytes) -> None:
        scratch = f"{self.root}/{_SCRATCH}{secrets.token_hex(6)}"
        with self.system.open_output_stream(scratch) as stream:
            stream.write(content)
        self.system.move(scratch, f"{self.root}/{name}")


def _stem(index: int) -> str:
    return f"part-{index:06d}"

"""A job's photos in fixed shards, and the folder of their results, which is tied to all that made them."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, ClassVar

from pyarrow import fs

from rpnkit.errors import InputError, RequirementError
from rpnkit.runtime.formats.onnx_file import parse_json
from rpnkit.runtime.scale_out.locations import Located
from rpnkit.spec.record import Record, versions_up_to

Shard = Sequence[Located]
Options = dict[str, int | float | str | None]  # by their names on the command line

_LARGEST_SHARD = 500  # photos: what a lost worker repeats
_FEWEST_SHARDS = 64  # so that a small job still spreads
_MOST_ATTEMPTS = 5  # Ray itself would retry for ever a shard that kills every worker
_READERS = 16  # threads that read the photos of finished shards again
_MANIFEST, _SCRATCH = "_job", ".partial-"


class _Manifest(Record):
    """What all of a job's shards depend on. A job resumes only if all of it is the same."""

    title: ClassVar[str] = "job record"

    format_version: Annotated[int, versions_up_to(2)] = 2
    model_sha256: str
    photos: int
    names_sha256: str
    shard_size: int
    options: Options | None = None  # version 1 has none

    def difference(self, wanted: "_Manifest") -> str:
        """Whose results this job's are, if not those of `wanted`."""
        if self.options is None or wanted.options is None:
            return "an earlier rpnkit, which did not record its photos' contents"
        if self.model_sha256 != wanted.model_sha256:
            return "another model"
        for option, value in self.options.items():
            if value != wanted.options.get(option):
                return f"a run with no {option}" if value is None else f"a run with {option} {value}"
        return f"{self.photos:,} other photos"


@dataclass(frozen=True)
class ShardFolder:
    """`part-N.json` appears whole, and last, so it marks shard N as finished.

    `part-N.errors` names its bad photos, and `_photos-N` is a hash of the bytes that its worker read.
    """

    system: fs.FileSystem
    root: str

    def start(self, model_sha256: str, photos: Sequence[Located], options: Options) -> list[Shard]:
        """Record the job, or check that the folder holds this very job. Returns all of its shards."""
        size = max(1, min(_LARGEST_SHARD, len(photos) // _FEWEST_SHARDS))
        shards = [photos[start : start + size] for start in range(0, len(photos), size)]
        names = hashlib.sha256(json.dumps([photo.name for photo in photos]).encode()).hexdigest()
        job = _Manifest(
            model_sha256=model_sha256, photos=len(photos), names_sha256=names, shard_size=size, options=options
        )
        if self.system.get_file_info(self.root).is_file:
            raise InputError(f"{self.root} is a file, but with --ray the output is a folder of shards.")
        self.system.create_dir(self.root)
        present = self._names()
        if _MANIFEST in present:
            earlier = _Manifest.from_dict(parse_json(self._read(_MANIFEST), f"{self.root}/{_MANIFEST}"))
            if earlier != job:
                raise InputError(
                    f"{self.root} holds the results of {earlier.difference(job)}. "
                    "Give another folder, or remove that one."
                )
            self._check_photos(shards)
        elif any(name.startswith("part-") for name in present):
            raise InputError(f"{self.root} holds part-* files of an unknown job. Give another folder.")
        else:
            self._write(_MANIFEST, job.model_dump_json().encode())
        self.remove_scratch()
        return shards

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

    def finish(self, index: int, results: bytes, errors: list[str], digests: Iterable[bytes]) -> None:
        """Store a shard with its photos' digests. A second attempt replaces the first, so none is there twice."""
        self._write(_fingerprint_name(index), _fingerprint(digests))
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

    def _check_photos(self, shards: Sequence[Shard]) -> None:
        """Raise if a finished shard's photos have changed. One that had a bad photo is redone, as that was mended."""
        present, mended = self._names(), []
        with ThreadPoolExecutor(_READERS) as pool:
            for index, shard in enumerate(shards):
                if f"{_stem(index)}.json" not in present:
                    continue
                now = _fingerprint(pool.map(lambda photo: photo.fetch().digest(), shard))
                if _fingerprint_name(index) in present and self._read(_fingerprint_name(index)) == now:
                    continue
                if f"{_stem(index)}.errors" not in present:
                    raise InputError(
                        f"{self.root} holds the results of other photos with the same names: those of "
                        f"{_stem(index)}.json, from {shard[0].name} on, have changed. "
                        "Give another folder, or remove that part to redo it."
                    )
                mended.append(index)
        for index in mended:
            self.system.delete_file(f"{self.root}/{_stem(index)}.json")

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


def _fingerprint_name(index: int) -> str:
    return f"_photos-{index:06d}"


def _fingerprint(digests: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(digests)).hexdigest().encode()

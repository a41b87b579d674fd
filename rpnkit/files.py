"""Writing outputs so that a failure loses nothing."""

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path

from rpnkit.errors import InputError, RequirementError
from rpnkit.signals import uninterrupted

StrPath = str | PathLike[str]


@contextmanager
def atomic_output(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which replaces `path` only if the block succeeds."""
    with _scratch_for(path) as (scratch, target):
        yield scratch
        _publish({scratch: target})


def write_file(path: StrPath, content: str | bytes) -> None:
    """Write `content` whole or not at all; text is UTF-8."""
    write_files({path: content})


def write_files(contents: Mapping[StrPath, str | bytes | Path], remove: Iterable[Path] = ()) -> None:
    """Write every file whole before any takes its place, the last first. A `Path` is a file to copy.

    The files `remove` are deleted just before that.
    """
    targets = {}
    with ExitStack() as outputs:
        for path, content in contents.items():
            scratch, target = outputs.enter_context(_scratch_for(path))
            targets[scratch] = target
            if isinstance(content, Path):
                with content.open("rb") as source, scratch.open("wb") as copy:
                    shutil.copyfileobj(source, copy)  # `copyfile` would blame a full disk on the source
            else:
                scratch.write_bytes(content.encode() if isinstance(content, str) else content)
        _publish(targets, remove)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. If it fills up, the error says so, since the user never named it."""
    with tempfile.TemporaryDirectory(prefix="rpnkit-") as folder:
        try:
            yield Path(folder)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not str(error.filename or folder).startswith(folder):
                raise
            raise RequirementError(
                f"The temporary folder {tempfile.gettempdir()} is full ({error.strerror}). "
                "Free some space, or set TMPDIR to another folder."
            ) from error


def resolved(path: StrPath) -> Path:
    """`path` with its links followed. It need not exist."""
    try:
        Path(path).stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(
                f"{path} leads into a loop of symbolic links. Mend the link, or give another path."
            ) from None
    return Path(path).resolve()


@contextmanager
def _scratch_for(path: StrPath) -> Iterator[tuple[Path, Path]]:
    """A scratch path that is gone after the block, and the file that it is to replace."""
    target = resolved(path)
    _check_is_file(target, path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{secrets.token_hex(6)}{target.suffix}")
    try:
        if target.exists():
            scratch.touch(0o600)  # the old file may be private
        yield scratch, target
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def _publish(targets: Mapping[Path, Path], remove: Iterable[Path] = ()) -> None:
    """Rename each scratch file to its target, whose mode it takes."""
    for scratch, target in targets.items():
        if target.exists():
            shutil.copymode(target, scratch)
    with uninterrupted():
        for path in remove:
            path.unlink(missing_ok=True)
        for scratch, target in reversed(list(targets.items())):
            scratch.replace(target)


def check_outputs(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath | None]) -> None:
    """Raise now, and not after slow work, if an output cannot be written, or is an input or another output."""
    targets: dict[Path, StrPath] = {}
    for path in filter(None, outputs):
        if (target := resolved(path)) in targets:
            raise InputError(f"The outputs {targets[target]} and {path} are one file. Give each its own name.")
        targets[target] = path
        _check_is_file(target, path)
        folder = next(parent for parent in target.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"Cannot write {path}: {folder} is not a folder that you may write in.")
    refuse_overwriting(targets.values(), inputs)


def refuse_overwriting(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath | None]) -> None:
    """Raise if an output is one of the inputs, under any name or link."""
    existing = {_identity(path): path for path in outputs if path is not None and Path(path).is_file()}
    if not existing:
        return
    for path in inputs:
        if path is not None and Path(path).is_file() and (output := existing.get(_identity(path))):
            raise InputError(f"The output {output} would overwrite the input {path}. Choose another output name.")


def _check_is_file(target: Path, name: StrPath) -> None:
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {name}: it exists and is not an ordinary file. Give a file name.")


def _identity(path: StrPath) -> tuple[int, int]:
    status = Path(path).stat()
    return status.st_dev, status.st_ino

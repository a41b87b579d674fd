"""Writing outputs so that a failure loses nothing."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from rpnkit.errors import InputError

StrPath = str | PathLike[str]


@contextmanager
def atomic_output(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which replaces `path` only if the block succeeds."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it exists and is not an ordinary file. Give a file name.")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{secrets.token_hex(6)}{target.suffix}")
    try:
        yield scratch
        scratch.replace(target)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_file(path: StrPath, content: str | bytes) -> None:
    """Write `content` whole or not at all; text is UTF-8."""
    with atomic_output(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def refuse_overwriting(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath | None]) -> None:
    """Raise if an output is one of the inputs, under any name or link."""
    existing = {_identity(path): path for path in outputs if path is not None and Path(path).is_file()}
    if not existing:
        return
    for path in inputs:
        if path is not None and Path(path).is_file() and (output := existing.get(_identity(path))):
            raise InputError(f"The output {output} would overwrite the input {path}. Choose another output name.")


def _identity(path: StrPath) -> tuple[int, int]:
    status = Path(path).stat()
    return status.st_dev, status.st_ino

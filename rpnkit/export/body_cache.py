"""Traced bodies, kept in the user's cache folder. They depend on the settings, and never on the weights."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import Any

from torch import nn

import rpnkit
from rpnkit.files import write_file
from rpnkit.spec.record import Record

_DIGEST_BYTES = hashlib.sha256().digest_size


def key_of(body: Callable[..., Any], inputs: object) -> str | None:
    """The name of `body` as this code traces it on such `inputs`, or None if it cannot be told from other bodies."""
    description = _describe(body)
    return description and hashlib.sha256(f"{_code_digest()} {description} {inputs!r}".encode()).hexdigest()


def load(key: str) -> bytes | None:
    """The stored graph, unless it is absent or damaged."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    digest, graph = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return graph if hashlib.sha256(graph).digest() == digest else None


def store(key: str, graph: bytes) -> None:
    with suppress(OSError):  # without a cache, the next export only takes as long as this one
        write_file(_path(key), hashlib.sha256(graph).digest() + graph)


def _path(key: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rpnkit", "bodies", key)


def _describe(value: Any) -> str | None:
    """Text that tells `value` from any other, or None if it has none, as a closure has none."""
    if value is None or isinstance(value, str | int | float | Record):
        return repr(value)
    if isinstance(value, FunctionType):
        is_ours = value.__module__.startswith("rpnkit.") and "<" not in value.__qualname__
        return f"{value.__module__}.{value.__qualname__}" if is_ours else None
    if isinstance(value, nn.Module) and type(value).__module__.startswith("rpnkit."):
        common = vars(nn.Module())
        parts = {name: part for name, part in vars(value).items() if name not in common} | dict(value.named_children())
        described = {name: _describe(part) for name, part in parts.items()}
        return None if None in described.values() else f"{type(value).__module__}.{type(value).__qualname__}{described}"
    return None


@cache
def _code_digest() -> str:
    """Of everything that decides what a body traces to."""
    package = Path(rpnkit.__file__).parent
    sources = [path for folder in ("export", "reference", "spec") for path in sorted((package / folder).glob("*.py"))]
    digest = hashlib.sha256(" ".join(version(name) for name in ("torch", "onnxscript", "onnx-ir", "onnx")).encode())
    for path in sources:
        digest.update(path.read_bytes())
    return digest.hexdigest()

"""TensorRT's record of how fast each of its kernels ran, which makes the next build quicker."""

from pathlib import Path
from typing import Any

from rpnkit.files import write_file
from rpnkit.plugins.toolkit import Toolkit
from rpnkit.runtime.backends.engine_caches import cache_path


def default_path(toolkit: Toolkit) -> Path:
    """A file for this TensorRT and GPU, in the user's cache folder."""
    return cache_path(str(toolkit), toolkit.gpu.name if toolkit.gpu else "", "timing")


def attach(config: Any, path: Path) -> Any:
    """Give a builder's config the stored cache, or an empty one if TensorRT refuses that, and return it."""
    cache = _read(config, path)
    if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
        config.set_timing_cache(cache := config.create_timing_cache(b""), ignore_mismatch=False)
    return cache


def store(config: Any, cache: Any, path: Path) -> None:
    """The lock keeps what a build beside this one added. The rename keeps the file whole if this one is killed.

    Polygraphy's own saving rewrites the file in place.
    """
    from polygraphy.util import LockFile

    path.parent.mkdir(parents=True, exist_ok=True)
    with LockFile(str(path)):
        if (stored := _read(config, path)) is not None:
            cache.combine(stored, ignore_mismatch=False)
        write_file(path, bytes(cache.serialize()))


def _read(config: Any, path: Path) -> Any:
    return config.create_timing_cache(path.read_bytes()) if path.is_file() else None

"""The caches that one TensorRT keeps for one kind of GPU, in the user's cache folder."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

from rpnkit.errors import InputError
from rpnkit.files import write_file


def cache_path(toolkit: str, gpu: str, suffix: str) -> Path:
    name = re.sub(r"[^\w.]+", "-", f"{toolkit} {gpu}")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rpnkit", f"{name}.{suffix}")


class KernelCache:
    """The kernels that TensorRT-RTX compiles as it loads and runs an engine. Every method needs a current GPU."""

    def __init__(self, config: Any, path: Path) -> None:
        """Attach the stored kernels to a runtime config. TensorRT-RTX ignores a damaged or foreign file."""
        self._cache, self._path = config.create_runtime_cache(), path
        try:
            self._stored = path.read_bytes()
        except OSError:
            self._stored = b""
        if self._stored:
            self._cache.deserialize(self._stored)
        config.set_runtime_cache(self._cache)

    def save(self) -> None:
        if (content := bytes(self._cache.serialize())) == self._stored:
            return
        self._stored = content
        try:
            write_file(self._path, content)
        except (OSError, InputError) as error:
            warnings.warn(f"The compiled kernels were not saved, so the next load is no quicker: {error}", stacklevel=2)

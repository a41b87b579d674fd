"""Reading named arrays from .npz and .safetensors files that nobody has vouched for."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from rpnkit.errors import InputError
from rpnkit.spec import limits

Array = NDArray[Any]

_DAMAGE = (SafetensorError, BadZipFile, EOFError, NotImplementedError, TypeError, ValueError, zlib.error)


@dataclass(frozen=True)
class Tensors:
    """An open file. Only what is asked for is read, so the rest may be of any size or type."""

    names: set[str]
    shape: Callable[[str], tuple[int, ...]]
    _load: Callable[[str], Array]

    def read(self, names: list[str]) -> list[Array]:
        if absent := [name for name in names if name not in self.names]:
            raise InputError(f"it has no {absent[0]}, so it was not saved for this model.")
        if (values := sum(math.prod(self.shape(name)) for name in names)) > limits.MAX_TENSOR_VALUES:
            raise InputError(
                f"its tensors hold {values:,} values. The limit is {limits.MAX_TENSOR_VALUES:,}: "
                "save fewer images to a file."
            )
        return [self._load(name) for name in names]


@contextmanager
def open_tensors(path: Path, zipped: bool) -> Iterator[Tensors]:
    """Every `InputError` from within the block, and any sign of damage, comes out naming `path`."""
    try:
        if not path.is_file():
            raise InputError("it is not an ordinary file.")
        with _open_npz(path) if zipped else _open_safetensors(path) as tensors:
            yield tensors
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except _DAMAGE as error:
        raise InputError(f"{path} is truncated, damaged or holds no plain arrays ({error}). Save it again.") from error


@contextmanager
def _open_npz(path: Path) -> Iterator[Tensors]:
    def shape(name: str) -> tuple[int, ...]:
        with archive.open(f"{name}.npy") as member:
            old = np.lib.format.read_magic(member) == (1, 0)
            return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(member)[0]

    def load(name: str) -> Array:
        with archive.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    with ZipFile(path) as archive:
        yield Tensors({name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")}, shape, load)


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Tensors]:
    import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16, which autocast gives)

    with safe_open(path, "np") as file:
        yield Tensors(set(file.keys()), lambda name: tuple(file.get_slice(name).get_shape()), file.get_tensor)

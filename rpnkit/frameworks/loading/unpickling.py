"""Reading a checkpoint's content as plain data. Whatever else a pickle names gets an inert stand-in, and never runs."""

import codecs
import io
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch
from safetensors.torch import load_file

from rpnkit.errors import InputError
from rpnkit.files import StrPath

RESAVE = "Where you trust it, load it and save the weights alone: torch.save(model.state_dict(), 'weights.pth')."
_LEGACY_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)[2:-1]


class Foreign(dict[Any, Any]):
    """Stands for an object of another library, or a call's result. It holds that object's items and attributes."""

    origin = "object"  # the name in the pickle

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if len(arguments) == 1 and isinstance(arguments[0], dict):
            self.update(arguments[0])

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __call__(self, *arguments: Any) -> "Foreign":
        return type(self)()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, item: Any) -> None:
        self[len(self)] = item

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.append(item)


@cache
def _data_makers() -> dict[str, Any]:
    """By the name in a pickle. NumPy 2 moved its helpers, and pickles of both ages are about."""
    array = np.zeros(1)
    helpers: dict[str, Any] = {
        "multiarray._reconstruct": array.__reduce__()[0],
        "multiarray.scalar": array[0].__reduce__()[0],
        "numeric._frombuffer": array.__reduce_ex__(5)[0],
    }
    tensors = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")  # private, but files name them
    return {
        "collections.OrderedDict": OrderedDict,
        "_codecs.encode": codecs.encode,  # how protocol 2 spells bytes
        "numpy.ndarray": np.ndarray,
        "numpy.dtype": np.dtype,
        **{f"numpy.{core}.{name}": helper for core in ("core", "_core") for name, helper in helpers.items()},
        **dict.fromkeys(("builtins.bytes", "__builtin__.bytes"), lambda: b""),  # and an empty array's
        **{f"torch._utils.{name}": getattr(torch._utils, name) for name in tensors},
        **{f"torch._utils._rebuild_parameter{form}": lambda data, *others: data for form in ("", "_with_state")},
        "torch.storage._load_from_bytes": _load_storage,
        "torch._tensor._rebuild_from_type_v2": lambda rebuild, subclass, arguments, state: rebuild(*arguments),
    }


def _load_storage(content: bytes) -> Any:
    """`pickle.dump` keeps each tensor's values as a small file of `torch.save`'s older form."""
    if not content.startswith(pickle.PROTO) or _LEGACY_MAGIC not in content[:32]:
        raise ValueError("a tensor's values are damaged")
    return _torch_load(io.BytesIO(content))


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        origin = f"{module}.{name}"
        maker = _data_makers().get(origin)
        if maker is None:
            return type("Foreign", (Foreign,), {"origin": origin})
        # A pickle may set attributes on what it is given, so it gets no function that others use.
        return maker if isinstance(maker, type) else partial(maker)


def _unpickle(file: IO[bytes], **options: Any) -> Any:
    return _DataUnpickler(file, encoding="latin1").load()


_AS_PICKLE_MODULE = SimpleNamespace(__name__=__name__, Unpickler=_DataUnpickler, load=_unpickle)


def read_content(path: StrPath) -> Any:
    """A `torch.save` file, safetensors or a plain pickle, whatever its extension."""
    with Path(path).open("rb") as file:
        start = file.read(32)
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is only a Git LFS pointer to a checkpoint. Fetch that with: git lfs pull")
        file.seek(0)
        try:
            if start[8:9] == b"{" and start[4:8] == bytes(4):
                return load_file(path)
            if start.startswith(b"PK\x03\x04"):
                _refuse_torchscript(path)
                return _torch_load(file)
            if _LEGACY_MAGIC in start:
                return _torch_load(io.BytesIO(file.read()))  # PyTorch would first try to unpack a file as a tar
            return _unpickle(file)
        except InputError:
            raise
        except Exception as error:  # a damaged file can fail inside these readers in any way
            reason = str(error).strip().split("\n")[0].split(". ")[0] or type(error).__name__
            raise InputError(
                f"{path} is truncated, or is not a checkpoint ({reason:.150}). "
                "Give a torch.save file, safetensors, or a detectron2 .pkl."
            ) from error


def _refuse_torchscript(path: StrPath) -> None:
    """`torch.load` would hand such an archive to `torch.jit.load`, which runs its code."""
    if "constants.pkl" in torch._C.PyTorchFileReader(str(path)).get_all_records():
        raise InputError(f"{path} is a TorchScript program, not a checkpoint. {RESAVE}")


def _torch_load(file: IO[bytes]) -> Any:
    # PyTorch's own `weights_only` reader cannot skip an object. Ours is as strict about what it calls.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(file, map_location="cpu", pickle_module=_AS_PICKLE_MODULE, weights_only=False)

"""Checkpoints as people save them. A pickle may name only the data types listed here, so no file runs code."""

import codecs
import hashlib
import pickle
import re
import warnings
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from rpnkit.errors import InputError
from rpnkit.files import StrPath

_CONTAINERS = ("model", "state_dict", "model_state_dict")
_WRAPPERS = re.compile(r"(?:(?:module|_orig_mod|model)\.)*")  # DataParallel, torch.compile, a training module
CLASS_SCORES = "roi_heads.box_predictor.cls_score.weight"  # in torchvision and detectron2 alike
# Older releases of detectron2 saved these, which follow from the config.
_DERIVED = ("pixel_mean", "pixel_std", "proposal_generator.anchor_generator.cell_anchors")
_LEGACY_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)[2:-1]
_RESAVE = "Where you trust it, load it and save the weights alone: torch.save(model.state_dict(), 'weights.pth')."


def _data_types() -> dict[str, Any]:
    """By the name in a pickle. NumPy 2 moved its helpers, and pickles of both ages are about."""
    array = np.zeros(1)
    helpers: dict[str, Any] = {
        "multiarray._reconstruct": array.__reduce__()[0],
        "multiarray.scalar": array[0].__reduce__()[0],
        "numeric._frombuffer": array.__reduce_ex__(5)[0],
    }
    paths = [f"{home}.{system}Path" for home in ("pathlib", "pathlib._local") for system in ("Posix", "Windows")]
    return {
        "argparse.Namespace": Namespace,
        "collections.OrderedDict": OrderedDict,
        "_codecs.encode": codecs.encode,  # how protocol 2 spells bytes
        "numpy.ndarray": np.ndarray,
        "numpy.dtype": np.dtype,
        **{f"numpy.{core}.{name}": helper for core in ("core", "_core") for name, helper in helpers.items()},
        **dict.fromkeys(paths, PurePath),
    }


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (found := _data_types().get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return found


@dataclass(frozen=True)
class Checkpoint:
    path: StrPath
    tensors: dict[str, Tensor]  # by name, without the prefixes of wrappers

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        with Path(self.path).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    def num_labels(self) -> int:
        """The number of classes, the background included."""
        scores = self.tensors.get(CLASS_SCORES)
        if scores is None or scores.ndim != 2:
            raise InputError(
                f"{self.path} has no {CLASS_SCORES}, so it is not the checkpoint of a whole Faster or Mask R-CNN. "
                f"Its keys are {_some(self.tensors)}."
            )
        return len(scores)

    def load_into(self, model: nn.Module) -> None:
        """Load every weight, or name those that do not fit."""
        if broken := [name for name, tensor in self.tensors.items() if tensor.isnan().any()]:
            raise InputError(
                f"{self.path} has NaN in {_some(broken)}. Give a checkpoint from before training diverged."
            )
        wanted = model.state_dict()
        prefix = _wrapper_prefix(wanted)
        tensors = {prefix + name: tensor for name, tensor in self.tensors.items()}
        mismatched = {
            name: f"{name} is {list(tensor.shape)} but must be {list(wanted[name].shape)}"
            for name, tensor in tensors.items()
            if name in wanted and tensor.shape != wanted[name].shape
        }
        try:  # the model's own loader knows the names that older versions of its framework gave
            missing, spare = model.load_state_dict({k: v for k, v in tensors.items() if k not in mismatched}, False)
        except RuntimeError as error:
            raise InputError(f"{self.path} does not fit the model. {' '.join(str(error).split()):.400}") from error
        problems = {
            "of the wrong shape": list(mismatched.values()),
            "missing": [name for name in missing if name not in mismatched],
            "that the model has no place for": [name for name in spare if not name.startswith(_DERIVED)],
        }
        if found := [f"{len(names)} key(s) {what}: {_some(names)}." for what, names in problems.items() if names]:
            raise InputError(
                f"{self.path} does not fit the model. {' '.join(found)} Name the architecture that was trained, "
                "or build it yourself and give FILE.py:function."
            )


def read_checkpoint(path: StrPath) -> Checkpoint:
    """Read a `torch.save` file, safetensors or a detectron2 pickle, whatever its extension."""
    if not Path(path).is_file():
        raise InputError(f"The checkpoint {path} is not a file. Give the path of one on this machine.")
    state = _load(path)
    while isinstance(state, Mapping) and (key := next((k for k in _CONTAINERS if k in state), None)):
        # Beside the weights, "model" may hold the architecture's name, or nothing.
        inner = next((state[k] for k in _CONTAINERS if isinstance(state.get(k), Mapping)), None)
        if inner is None:
            raise InputError(f"In {path}, {key!r} is a {type(state[key]).__name__}, not a state dict. {_RESAVE}")
        state = inner
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}, not a state dict. {_RESAVE}")
    tensors = {str(name): _tensor(value) for name, value in state.items() if _is_weight(value)}
    if not tensors:
        raise InputError(
            f"{path} has no weights at its top level, nor under {', '.join(_CONTAINERS)}. Its keys are {_some(state)}."
        )
    prefix = _wrapper_prefix(tensors)
    return Checkpoint(path, {name.removeprefix(prefix): tensor for name, tensor in tensors.items()})


def _load(path: StrPath) -> Any:
    with Path(path).open("rb") as file:
        start = file.read(32)
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is only a Git LFS pointer to a checkpoint. Fetch that with: git lfs pull")
        file.seek(0)
        try:
            if start[8:9] == b"{" and start[4:8] == bytes(4):
                return load_file(path)
            if start.startswith(b"PK\x03\x04") or _LEGACY_MAGIC in start:
                allowed = [(value, name) for name, value in _data_types().items()]
                dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefdU"}
                with torch.serialization.safe_globals([*allowed, *dtypes]), warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # of pickle protocols and TorchScript; the error says it again
                    return torch.load(file, map_location="cpu", weights_only=True)
            return _DataUnpickler(file, encoding="latin1").load()
        except Exception as error:  # a damaged file can fail inside these readers in any way
            cut_in_a_name = _LEGACY_MAGIC in start and not file.read(1)
            if not cut_in_a_name and (named := re.search(r"GLOBAL ([\w.]+)", str(error))):
                raise InputError(
                    f"{path} holds a pickled {named[1]:.100}, and loading that could run code. {_RESAVE}"
                ) from error
            reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().split("\n")[0].split(". ")[0]
            raise InputError(
                f"{path} is truncated, or is not a checkpoint ({reason or type(error).__name__:.150}). "
                "Give a torch.save file, safetensors, or a detectron2 .pkl."
            ) from error


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.char in "?bhilqBefd")


def _tensor(value: Tensor | np.ndarray) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))


def _wrapper_prefix(names: Collection[str]) -> str:
    """The wrappers' prefix that all of `names` share."""
    prefixes = {match[0] for name in names if (match := _WRAPPERS.match(name))}
    shortest = min(prefixes, key=len, default="")
    return shortest if all(prefix.startswith(shortest) for prefix in prefixes) else ""


def _some(names: Collection[Any]) -> str:
    shown = [f"{name!s:.120}" for name, _ in zip(names, range(4), strict=False)]
    return ", ".join(shown) + (", ..." if len(names) > len(shown) else "") if shown else "none"

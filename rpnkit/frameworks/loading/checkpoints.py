"""Checkpoints as trainers write them."""

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.frameworks.loading.unpickling import RESAVE, Foreign, read_content
from rpnkit.frameworks.loading.weight_sets import choose_set, find_sets, is_average, sections, without_wrappers

CLASS_SCORES = "roi_heads.box_predictor.cls_score.weight"  # in torchvision and detectron2 alike
_DERIVED = "proposal_generator.anchor_generator.cell_anchors"  # older releases of detectron2 saved these


@dataclass(frozen=True)
class Checkpoint:
    path: StrPath
    tensors: dict[str, Tensor]  # one set of weights, by name, without the prefixes of wrappers
    key: str | None = None  # of that set, where the file has several
    other_keys: tuple[str, ...] = ()
    beside: Mapping[Any, Any] = field(default_factory=dict)  # the whole file, as plain data
    unaveraged: Mapping[str, Any] = field(default_factory=dict)  # the set that `tensors` is an average of

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        with Path(self.path).open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    @property
    def has_swapped_average(self) -> bool:
        """mmengine's EMAHook, which counts its `steps`, saves the average as the weights, and the reverse."""
        section = self.beside.get("ema_state_dict")
        return isinstance(section, Mapping) and "steps" in section and "meta" in self.beside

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
        wanted = model.state_dict()
        # A name with no dot belongs to no layer: it is a trainer's own buffer, such as a count of steps.
        weights = {name: tensor for name, tensor in self.tensors.items() if "." in name or name in wanted}
        # An average is often of the parameters alone, and is used with the model's own statistics.
        buffers = (name for name, _ in model.named_buffers() if name in wanted and name in self.unaveraged)
        weights = {name: _tensor(self.unaveraged[name]) for name in buffers} | weights
        if broken := [name for name, tensor in weights.items() if tensor.isnan().any()]:
            raise InputError(
                f"{self.path} has NaN in {_some(broken)}. Give a checkpoint from before training diverged."
            )
        own_names = {_plain(name): name for name in wanted}
        tensors = {
            name if name in wanted else own_names.get(_plain(name), name): tensor for name, tensor in weights.items()
        }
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


def read_checkpoint(path: StrPath, key: str | None = None, wanted: Collection[str] = ()) -> Checkpoint:
    """The set of weights that `key` names, or the default one. `wanted` names the parameters of a built model."""
    if not Path(path).is_file():
        raise InputError(f"The checkpoint {path} is not a file. Give the path of one on this machine.")
    content = read_content(path)
    sets = find_sets(content, wanted)
    if not sets:
        _refuse_for_no_weights(path, content)
    try:
        key = choose_set(list(sets), key)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    tensors = {name: _tensor(value) for name, value in sets.pop(key).items()}
    plain = [weights for name, weights in sets.items() if not is_average(name)]
    unaveraged = plain[0] if is_average(key) and len(plain) == 1 else {}
    beside = content if isinstance(content, dict) else {}
    return Checkpoint(path, tensors, key if sets else None, tuple(sets), beside, unaveraged)


def _refuse_for_no_weights(path: StrPath, content: Any) -> NoReturn:
    values = [content, *(value for _, section in sections(content) for value in section.values())]
    foreign = [value for value in values if isinstance(value, Foreign)]
    if foreign:
        origin = max(foreign, key=len).origin
        raise InputError(f"{path} holds a pickled {origin:.100}, and loading that could run code. {RESAVE}")
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state dict. {RESAVE}")
    raise InputError(f"{path} holds no weights. Its keys are {_some(content)}.")


def _tensor(value: Tensor | np.ndarray) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))


def _plain(name: str) -> str:
    """Without the marks of DataParallel and other wrappers, which either side may have around any part."""
    return re.sub(r"\bmodule\.", "", without_wrappers(name))


def _some(names: Collection[Any]) -> str:
    shown = [f"{name!s:.120}" for name, _ in zip(names, range(4), strict=False)]
    return ", ".join(shown) + (", ..." if len(names) > len(shown) else "") if shown else "none"

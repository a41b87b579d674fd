"""Settings that a trainer saved beside the weights, held against those that would be assumed."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from rpnkit.errors import InputError
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.frameworks.loading.unpickling import Foreign
from rpnkit.frameworks.loading.weight_sets import sections
from rpnkit.frameworks.torchvision.published import ancestor_in_cache, named_weights, settings_of

_OTHER_NAMES = {
    "score_thresh": "box_score_thresh",
    "nms_thresh": "box_nms_thresh",
    "detections_per_img": "box_detections_per_img",
    "anchor_ratios": "aspect_ratios",
}
_DEEPEST = 4  # a list for each level, with omegaconf's nodes between


def require_as_stated(name: str, checkpoint: Checkpoint, assumed: Mapping[str, Any]) -> None:
    """Stop unless the checkpoint of the model `name` agrees with each of `assumed`, or is silent about it."""
    differing: dict[str, tuple[str, Any]] = {}
    for place, key, value in _stated(name, checkpoint):
        if key in assumed and not _same(key, value, assumed[key]):
            differing.setdefault(key, (place, _as_setting(key, value, assumed[key])))
    if not differing:
        return
    found = "; ".join(
        f"{place} gives {key} {_text(value)}, where {_text(assumed[key])} would be assumed"
        for key, (place, value) in differing.items()
    )
    options = " ".join(f"--set {shlex.quote(f'{key}={_text(value)}')}" for key, (_, value) in differing.items())
    raise InputError(
        f"{checkpoint.path} states other settings than those of torchvision:{name}: {found}. "
        f"If the model was built with them, add {options}. If not, give the right value with --set."
    )


def _stated(name: str, checkpoint: Checkpoint) -> Iterator[tuple[str, str, Any]]:
    """(place, key, value) for every number or list of numbers, and for what the first weights imply."""
    ancestor = ancestor_in_cache(name, checkpoint)
    yield from ((f"its descent from {ancestor}", *setting) for setting in settings_of(name, ancestor).items())
    for path, section in sections(checkpoint.beside):
        for key, stored in section.items():
            if not isinstance(key, str) or "." in key:  # a weight
                continue
            place, value = f"{path}{key}".replace("._content", ""), _unwrapped(stored)
            if key == "weights" or (key == "pretrained" and value is True):
                first = named_weights(name, "DEFAULT" if value is True else value)
                yield from ((place, *setting) for setting in settings_of(name, first).items())
            elif _numbers(value):
                yield place, _OTHER_NAMES.get(key, key), value


def _unwrapped(value: Any, depth: int = 0) -> Any:
    """Plain values from omegaconf's nodes, tuples and small arrays."""
    if depth > 2 * _DEEPEST:
        return None
    if isinstance(value, Foreign):
        return _unwrapped(value.get("_val", value.get("_content")), depth + 1)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist() if np.prod(value.shape) <= 64 else None
    if isinstance(value, list | tuple):
        return [_unwrapped(item, depth + 2) for item in value] if len(value) <= 64 else None
    return value


def _numbers(value: Any) -> list[float]:
    """All the numbers in nested lists, or none if they hold anything else."""
    if not isinstance(value, list | tuple):
        return [value] if isinstance(value, int | float) and not isinstance(value, bool) else []
    parts = [_numbers(item) for item in value]
    return [number for part in parts for number in part] if all(parts) else []


def _same(key: str, stated: Any, assumed: Any) -> bool:
    """A short list may stand for each level or channel."""
    expected, given = _numbers(assumed), _numbers(_as_setting(key, stated, assumed))
    repeated = given * (len(expected) // len(given))
    return bool(expected) and len(repeated) == len(expected) and np.allclose(repeated, expected, rtol=1e-6, atol=0)


def _as_setting(key: str, stated: Any, assumed: Any) -> Any:
    """In the form that `--set` takes. Of several `min_size`s for training, torchvision infers with the last."""
    if key == "min_size":
        return _numbers(stated)[-1]
    is_flat = isinstance(stated, list) and not isinstance(stated[0], list)
    if key == "anchor_sizes" and is_flat and len(stated) == len(_numbers(assumed)) == len(assumed):
        return [[size] for size in stated]
    if key in ("anchor_sizes", "aspect_ratios") and is_flat:
        return [stated] * len(assumed)
    return stated


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))

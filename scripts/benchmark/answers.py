"""What a whole detector finds in a photo, in one form for every route, and how two routes' answers compare."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from rpnkit import runtime
from rpnkit.runtime.agreement import measure_agreement
from rpnkit.spec.quantization import AgreementRule
from scripts.benchmark.inputs import as_tensor
from scripts.benchmark.racing import share_in_common

_SCALE = np.float32([1, 1, 1, 1, 250, 1, 0.01])  # 0.5 is half a pixel, 0.002 in score, or 50 pixels of a mask's area

Found = Sequence[Any]  # boxes, labels, scores and, if there are any, masks at the photo's size


class OnePhoto(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, image: Tensor) -> Found:
        (found,) = self.model([image])
        return [found[key] for key in ("boxes", "labels", "scores", "masks") if key in found]


def in_pytorch(model: nn.Module, pixels: np.ndarray) -> Found:
    return OnePhoto(model)(as_tensor(pixels))


def pasted(found: runtime.Detections) -> Found:
    return found.boxes, found.labels, found.scores, *([] if found.box_masks is None else [found.full_masks()])


def agreement_with(model: nn.Module, photos: Sequence[np.ndarray]) -> Callable[[int, Found], float]:
    expected = [_rows(in_pytorch(model, pixels)) for pixels in photos]
    return lambda i, found: share_in_common([_rows(found)], [expected[i]], tolerance=0.5)


def confident_objects_kept(expected: Sequence[Found], found: Sequence[Found]) -> float:
    """The share that INT8's own rule counts as kept, over all the photos."""
    pairs = [(_objects(theirs), _objects(ours)) for theirs, ours in zip(expected, found, strict=True)]
    kept, objects = measure_agreement(pairs, AgreementRule())
    return kept / objects


def _objects(found: Found) -> Any:
    return SimpleNamespace(**dict(zip(("boxes", "labels", "scores"), map(np.asarray, found), strict=False)))


def _rows(found: Found) -> np.ndarray:
    boxes, labels, scores, *masks = map(np.asarray, found)
    areas = [np.count_nonzero(mask > 0.5) for mask in masks[0]] if masks else np.zeros(len(boxes))
    return np.column_stack([boxes, scores, labels, areas]) * _SCALE

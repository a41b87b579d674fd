"""From the heat maps inside each box to keypoints in the photo's pixels."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rpnkit.runtime.products import product

# The third value of a keypoint: "visible" is always 1 (torchvision), and "scored" a probability (detectron2).
KeypointRule = Literal["visible", "scored"]

_SHARPNESS = -0.75  # of torch's cubic kernel
_ON_THE_BORDER = 1e-3  # pixels: what scaling a box to the photo and back may move it by, with room to spare


@dataclass(frozen=True, eq=False)
class Keypoints:
    """K keypoints for each of n detections."""

    points: NDArray[np.float32]  # [n, K, 3]: x, y and the rule's third value
    scores: NDArray[np.float32]  # [n, K]: the peak's logit, or its probability where the rule is "scored"
    rule: KeypointRule = "visible"

    def select(self, indices: NDArray[np.intp]) -> "Keypoints":
        return replace(self, points=self.points[indices], scores=self.scores[indices])

    def coco_fields(self, index: int) -> dict[str, Any]:
        points = self.points[index].astype(np.float64)
        # detectron2 writes pixel indices, as COCO's annotations hold, where its own coordinates are continuous.
        points[:, :2] = (points[:, :2] - (0.5 if self.rule == "scored" else 0)).round(4)
        return {"keypoints": points.ravel().tolist()}


def decode(maps: NDArray[np.float32], boxes: NDArray[np.float32], rule: KeypointRule) -> Keypoints:
    """Each keypoint is the centre of the highest cell, once its map is resized bicubically to a cell for each pixel.

    Args:
        maps: [n, K, S, S] logits.
        boxes: [n, 4] in the network's input pixels, which the keypoints are in too.
    """
    sides = np.maximum(np.nan_to_num(boxes[:, 2:] - boxes[:, :2]), 1)
    grids = np.ceil(sides)
    cells, peaks = np.zeros((*maps.shape[:2], 2), np.float32), np.zeros(maps.shape[:2], np.float32)
    for index, (width, height) in enumerate(grids.astype(int).tolist()):
        down, across = _cubic_weights(maps.shape[2], height), _cubic_weights(maps.shape[3], width).T
        for keypoint, logits in enumerate(maps[index]):
            resized = product(down, product(logits, across))
            y, x = divmod(int(resized.argmax()), width)
            cells[index, keypoint], peaks[index, keypoint] = (x, y), resized[y, x]
    places = (cells + np.float32(0.5)) * (sides / grids)[:, None] + boxes[:, None, :2]
    if rule == "visible":
        return Keypoints(np.dstack([places, np.ones_like(peaks)]), peaks, rule)
    scores = 1 / np.exp(maps - peaks[..., None, None]).sum(axis=(2, 3))
    return Keypoints(np.dstack([places, scores]), scores, rule)


def decode_in_photo(
    maps: NDArray[np.float32],
    boxes: NDArray[np.float32],
    photo_size: tuple[int, int],
    resized_size: tuple[int, int],
    rule: KeypointRule,
) -> Keypoints:
    """As `decode`, with the boxes and the keypoints in the photo's pixels."""
    corner = np.array(resized_size[::-1] * 2, np.float32)
    ratios = np.array(photo_size[::-1] * 2, np.float32) / corner
    seen = boxes / ratios
    # A box across the whole image has a whole width, which one bit more would round up by a cell.
    found = decode(maps, np.where(abs(seen - corner) < _ON_THE_BORDER, corner, seen), rule)
    found.points[..., :2] *= ratios[:2]
    return found


@lru_cache(maxsize=64)
def _cubic_weights(old: int, new: int) -> NDArray[np.float32]:
    """[new, old]: what each new cell takes from each old one. Past the border, the last cell repeats."""
    centres = (np.arange(new) + 0.5) * (old / new) - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    distance = abs(taps - centres[:, None])
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance**2 + 1
    far = _SHARPNESS * (distance - 1) * (distance - 2) ** 2
    weights = np.zeros((new, old))
    np.add.at(weights, (np.arange(new)[:, None], taps.clip(0, old - 1).astype(int)), np.where(distance <= 1, near, far))
    return weights.astype(np.float32)

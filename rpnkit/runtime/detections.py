"""What a model found in one photo."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.runtime.masks import rle
from rpnkit.runtime.masks.pasting import Edges, PasteRule, paste


@dataclass(frozen=True, eq=False)
class Detections:
    """One photo's detections, best first. Masks stay small until a method pastes them, as the framework does."""

    boxes: NDArray[np.float32]  # [n, 4]: x1, y1, x2, y2 in the photo's pixels
    scores: NDArray[np.float32]  # [n]
    labels: NDArray[np.int32]  # [n]: the framework's own; zeros for proposals
    photo_size: tuple[int, int]  # height, width
    box_masks: NDArray[np.float32] | None = None  # [n, M, M]: probabilities inside each box
    mask_paste: PasteRule = "resize"

    def __len__(self) -> int:
        return len(self.boxes)

    def cropped_mask(self, index: int) -> tuple[NDArray[np.bool_], tuple[int, int]]:
        """The smallest rectangle that holds that mask, and the (top, left) of its place in the photo."""
        edges, height = self._edges[index], self.photo_size[0]
        if not len(edges):
            return np.zeros((0, 0), bool), (0, 0)
        (start_x, start_y), (end_x, end_y) = np.divmod(edges[::2], height), np.divmod(edges[1::2] - 1, height)
        wraps = (start_x != end_x).any()  # a run that goes on into the next column touches both borders
        top, bottom = (0, height) if wraps else (int(start_y.min()), int(end_y.max()) + 1)
        left, width, rows = int(start_x[0]), int(end_x[-1] - start_x[0]) + 1, bottom - top
        runs = np.stack([(start_x - left) * rows + start_y, (end_x - left) * rows + end_y + 1], axis=1) - top
        return _paint(runs.ravel(), rows, width), (top, left)

    def full_masks(self) -> NDArray[np.bool_]:
        """[n, height, width]. Each is stored column by column, which is the order that pycocotools encodes."""
        height, width = self.photo_size
        masks = np.zeros((len(self._edges), width, height), bool).transpose(0, 2, 1)
        for index, mask in enumerate(masks):
            crop, (top, left) = self.cropped_mask(index)
            mask[top : top + crop.shape[0], left : left + crop.shape[1]] = crop
        return masks

    def rle(self, index: int) -> dict[str, Any]:
        """That mask in COCO's compressed run-length form."""
        return {"size": list(self.photo_size), "counts": self._rle_texts[index]}

    def rles(self) -> list[dict[str, Any]]:
        """Every mask in that form."""
        return [self.rle(index) for index in range(len(self._rle_texts))]

    @cached_property
    def _edges(self) -> list[Edges]:
        if self.box_masks is None:
            raise InputError("These detections have no masks, since the model has no mask head.")
        return paste(self.box_masks, self.boxes, self.photo_size, self.mask_paste)

    @cached_property
    def _rle_texts(self) -> list[str]:
        return rle.encode(self._edges, self.photo_size[0] * self.photo_size[1])


def _paint(edges: Edges, height: int, width: int) -> NDArray[np.bool_]:
    lengths = np.diff(np.concatenate([[0], edges, [height * width]]))
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(width, height).T

"""One photo's masks in that photo's pixels. They are pasted as runs, and painted only on request."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.runtime.masks import rle
from rpnkit.runtime.masks.pasting import Edges


class PastedMasks:
    def __init__(self, edges: Sequence[Edges], photo_size: tuple[int, int]) -> None:
        self._edges, self._photo_size = edges, photo_size

    def select(self, indices: NDArray[np.intp]) -> "PastedMasks":
        return PastedMasks([self._edges[index] for index in indices], self._photo_size)

    def cropped(self, index: int) -> tuple[NDArray[np.bool_], tuple[int, int]]:
        edges, height = self._edges[index], self._photo_size[0]
        if not len(edges):
            return np.zeros((0, 0), bool), (0, 0)
        start_x, start_y = np.divmod(edges[::2], height)
        end_x, end_y = np.divmod(edges[1::2] - 1, height)
        wraps = (start_x != end_x).any()  # a run that goes on into the next column touches both borders
        top, bottom = (0, height) if wraps else (int(start_y.min()), int(end_y.max()) + 1)
        left, right = int(start_x[0]), int(end_x[-1]) + 1
        rows = bottom - top
        runs = np.stack([(start_x - left) * rows + start_y, (end_x - left) * rows + end_y + 1], axis=1) - top
        return _paint(runs.ravel(), rows, right - left), (top, left)

    def full(self) -> NDArray[np.bool_]:
        height, width = self._photo_size
        masks = np.zeros((len(self._edges), width, height), bool).transpose(0, 2, 1)
        for index, mask in enumerate(masks):
            crop, (top, left) = self.cropped(index)
            mask[top : top + crop.shape[0], left : left + crop.shape[1]] = crop
        return masks

    def rle(self, index: int) -> dict[str, Any]:
        return {"size": list(self._photo_size), "counts": self._rle_texts[index]}

    def coco_fields(self, index: int) -> dict[str, Any]:
        return {"segmentation": self.rle(index)}

    @cached_property
    def _rle_texts(self) -> list[str]:
        return rle.encode(self._edges, self._photo_size[0] * self._photo_size[1])


def _paint(edges: Edges, height: int, width: int) -> NDArray[np.bool_]:
    lengths = np.diff(np.concatenate([[0], edges, [height * width]]))
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(width, height).T

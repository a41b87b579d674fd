"""The statistics of what each filter of a layer reads, which tell how its weights' errors add up."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

# Only weights within one block of this many make up for each other's errors, which bounds the time and the memory.
_BLOCK = 1152


class PatchStatistics:
    """The second moments of patches of `size` values, in the order of one filter's weights."""

    def __init__(self, size: int) -> None:
        self.blocks = [slice(start, min(start + _BLOCK, size)) for start in range(0, size, _BLOCK)]
        self._count = 0
        self._products = [np.zeros((block.stop - block.start,) * 2, np.float32) for block in self.blocks]

    def add(self, patches: NDArray[np.float32]) -> None:
        self._count += len(patches)
        for products, block in zip(self._products, self.blocks, strict=True):
            products += patches[:, block].T @ patches[:, block]

    def second_moments(self, block: int) -> NDArray[np.float64]:
        """The mean of each product of two of that block's values."""
        return self._products[block].astype(np.float64) / self._count


def all_patches(node: ir.Node, features: NDArray[Any], kernel: tuple[int, ...]) -> NDArray[Any]:
    """A view of what `node` multiplies by its filters: [N, H, W, C, kh, kw] for a Conv, and else [rows, 1, 1, C]."""
    if node.op_type != "Conv":
        return features.reshape(-1, 1, 1, features.shape[-1])
    top, left, bottom, right = node.attributes.get_ints("pads", (0, 0, 0, 0))
    strides, dilations = (node.attributes.get_ints(name, (1, 1)) for name in ("strides", "dilations"))
    if top or left or bottom or right:
        features = np.pad(features, ((0, 0), (0, 0), (top, bottom), (left, right)))
    spans = tuple((side - 1) * dilation + 1 for side, dilation in zip(kernel, dilations, strict=True))
    windows = sliding_window_view(features, spans, axis=(2, 3))
    return np.moveaxis(windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]], 1, 3)


def sample(patches: NDArray[Any], count: int, random: np.random.Generator) -> NDArray[np.float32]:
    """At most `count` of `all_patches`, as rows."""
    total = math.prod(patches.shape[:3])
    chosen = np.sort(random.choice(total, min(count, total), replace=False))
    return patches[np.unravel_index(chosen, patches.shape[:3])].reshape(len(chosen), -1)

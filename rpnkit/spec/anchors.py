"""Cell anchors, in each framework's own precision and order."""

import numpy as np
from numpy.typing import NDArray

from rpnkit.spec.dialects import Dialect


def cell_anchors(
    dialect: Dialect, stride: int, sizes: tuple[float, ...], ratios: tuple[float, ...], offset: float
) -> NDArray[np.float32]:
    """The anchors of cell (0, 0) as [A, 4] (x1, y1, x2, y2). Ratios are height / width; `offset` is in strides."""
    size, ratio = np.array(sizes)[None, :], np.array(ratios)[:, None]
    root, single = np.sqrt(ratio.astype(np.float32)), size.astype(np.float32)
    centre = 0.0
    match dialect.anchor_rule:
        case "pixel":
            base = dialect.anchor_base or stride
            base_width = np.round(np.sqrt(base * base / ratio))
            width, height = base_width * size / base - 1, np.round(base_width * ratio) * size / base - 1
            centre = (base - 1) / 2
        case "rounded":
            width, height = 2 * np.round(1 / root * single / 2), 2 * np.round(root * single / 2)
        case "area":
            width = np.sqrt(size**2 / ratio).T  # the one rule with the size outer and the ratio inner
            height = ratio.T * width
        case "scaled":
            scale = (size / stride).astype(np.float32)
            width, height = stride * (1 / root) * scale, stride * root * scale
    corners = centre + np.stack([-width, -height, width, height], axis=-1).reshape(-1, 4) / 2
    if dialect.truncates_anchors:
        corners = np.trunc(corners)
    return corners.astype(np.float32) + np.float32(offset * stride)

"""Box arithmetic, shared by the reference and the exported graphs.

Boxes are (x1, y1, x2, y2) along `dim`, which is negative. Arithmetic is in the order that the frameworks use.
"""

import torch
from torch import Tensor

from rpnkit.spec import BoxCoding
from rpnkit.spec.coding import Quad


def decode(anchors: Tensor, deltas: Tensor, coding: BoxCoding, dim: int = -1) -> Tensor:
    """Move and scale `anchors` by `deltas` (dx, dy, dw, dh). Not clipped; a NaN delta gives a NaN corner."""
    rules = coding.dialect
    if any(weight != 1 for weight in coding.weights):
        deltas = deltas / _along(dim, coding.weights, deltas)
    if any(coding.means):
        deltas = deltas + _along(dim, coding.means, deltas)
    shift, scale = deltas.split(2, dim)
    if rules.scale_min is not None or rules.scale_max is not None:
        scale = scale.clamp(rules.scale_min, rules.scale_max)
    centre, size = _centre_and_size(anchors, coding, dim)
    centre = shift * size + centre
    half = 0.5 * (scale.exp() * size)
    return torch.cat([centre - half, _plus(centre + half, -rules.corner_offset)], dim)


def encode(anchors: Tensor, boxes: Tensor, coding: BoxCoding) -> Tensor:
    """The deltas [..., 4] that move `anchors` onto `boxes`."""
    centre, size = _centre_and_size(anchors, coding, -1)
    target_centre, target_size = _centre_and_size(boxes, coding, -1)
    deltas = torch.cat([(target_centre - centre) / size, (target_size / size).log()], -1)
    return (deltas - deltas.new_tensor(coding.means)) * deltas.new_tensor(coding.weights)


def clip_limits(image_sizes: Tensor, coding: BoxCoding) -> Tensor:
    """[N, 4] float32: the largest x1, y1, x2 and y2 of each image, from [N, 2] (height, width)."""
    height, width = _plus(image_sizes.float(), -coding.dialect.pixel_offset).split(1, -1)
    return torch.cat([width, height, width, height], -1)


def decode_and_test(
    anchors: Tensor, deltas: Tensor, limits: Tensor, coding: BoxCoding, dim: int = -1
) -> tuple[Tensor, Tensor]:
    """Decode, clip to `limits` (which broadcasts against the boxes), and apply the dialect's filters.

    Returns:
        boxes: shaped as `deltas`; those that fail may hold NaN.
        passes: bool, without `dim`.
    """
    boxes = decode(anchors, deltas, coding, dim)
    # Tested before the clip, and on the deltas too, because not every backend's clamp passes a NaN on.
    broken = deltas.isnan() | (~(boxes.abs() < torch.inf) if coding.dialect.drops_non_finite else boxes.isnan())
    boxes = torch.minimum(boxes.clamp(min=0), limits)
    broken_low, broken_high = broken.split(2, dim)
    passes = ~(broken_low | broken_high)
    if coding.min_side is not None:
        passes = passes & (sides(boxes, coding.dialect.pixel_offset, dim) >= coding.min_side)
    along_x, along_y = passes.unbind(dim)
    return boxes, along_x & along_y


def sides(boxes: Tensor, offset: int = 0, dim: int = -1) -> Tensor:
    """Width and height along `dim`."""
    low, high = boxes.split(2, dim)
    return _plus(high - low, offset)


def area(boxes: Tensor, offset: int = 0) -> Tensor:
    width, height = sides(boxes, offset).unbind(-1)
    return width * height


def with_iou_offset(boxes: Tensor, offset: int) -> Tensor:
    """Boxes [..., 4] whose ordinary IoU is the dialect's, for NMS operators that know of no offset."""
    if not offset:
        return boxes
    low, high = boxes.split(2, -1)
    # Rounding can leave a sub-pixel box inverted, and operators disagree about those.
    return torch.cat([low, torch.maximum(high + offset, low)], -1)


def pairwise_iou(first: Tensor, second: Tensor, offset: int = 0) -> Tensor:
    """[..., A, B] from [..., A, 4] and [..., B, 4]. Two empty boxes give NaN, which is above no threshold."""
    a, b = first.unsqueeze(-2).unbind(-1), second.unsqueeze(-3).unbind(-1)
    width = _plus(torch.minimum(a[2], b[2]) - torch.maximum(a[0], b[0]), offset).clamp(min=0)
    height = _plus(torch.minimum(a[3], b[3]) - torch.maximum(a[1], b[1]), offset).clamp(min=0)
    shared = width * height
    return shared / (area(first, offset).unsqueeze(-1) + area(second, offset).unsqueeze(-2) - shared)


def _centre_and_size(boxes: Tensor, coding: BoxCoding, dim: int) -> tuple[Tensor, Tensor]:
    low, high = boxes.split(2, dim)
    size = _plus(high - low, coding.dialect.pixel_offset)
    return (low + high) * 0.5 if coding.dialect.midpoint_centre else low + 0.5 * size, size


def _plus(values: Tensor, offset: int) -> Tensor:
    return values + offset if offset else values


def _along(dim: int, values: Quad, like: Tensor) -> Tensor:
    return like.new_tensor(values).reshape(4, *[1] * (-dim - 1))

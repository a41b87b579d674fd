"""RoIAlign over a feature pyramid."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import roi_align

from rpnkit.reference.boxes import area
from rpnkit.reference.rows import real_rows
from rpnkit.spec import RoiAlignSpec


def assign_levels(spec: RoiAlignSpec, boxes: Tensor) -> Tensor:
    """int64 [...]: the level, counted from the finest, that each of `boxes` [..., 4] is pooled from."""
    areas = area(boxes, spec.pixel_offset)
    levels = torch.zeros_like(areas, dtype=torch.int64)
    for least in spec.level_areas:
        levels = levels + (areas >= least).long()
    return levels


def multi_level_roi_align(spec: RoiAlignSpec, features: Sequence[Tensor], boxes: Tensor, counts: Tensor) -> Tensor:
    """Pool the real rows of `boxes` [N, R, 4] from `features`, [N, C, H, W] for each of `spec.strides`.

    Returns:
        [counts.sum(), C, P, P] float32, image by image.
    """
    image, row = real_rows(counts, boxes.shape[1]).nonzero(as_tuple=True)
    rois = torch.cat([image[:, None].float(), boxes[image, row]], 1)
    levels = assign_levels(spec, rois[:, 1:])
    size = spec.output_size
    pooled = rois.new_empty(len(rois), features[0].shape[1], size, size)
    for level, (feature, stride) in enumerate(zip(features, spec.strides, strict=True)):
        here = levels == level
        pooled[here] = roi_align(feature.float(), rois[here], size, 1 / stride, spec.sampling_ratio, spec.aligned)
    return pooled

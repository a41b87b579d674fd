"""Where RoIAlign samples, for the backends that pool by gathering pixels. Bilinear weights separate by axis."""

from typing import NamedTuple

import torch
from torch import Tensor

from rpnkit.spec import RoiAlignSpec


class Axis(NamedTuple):
    """One axis of n boxes, in the pixels of each box's own level. All are [n] float32."""

    start: Tensor
    bin_size: Tensor
    samples: Tensor  # in each bin; 0 for an empty aligned box
    extent: Tensor  # of the level


def box_axes(spec: RoiAlignSpec, boxes: Tensor, levels: Tensor, grids: Tensor) -> tuple[Axis, Axis]:
    """The y and x axes of `boxes` [n, 4], given their `levels` [n] and each level's (height, width) [L, 2]."""
    scaled = boxes * boxes.new_tensor([1 / stride for stride in spec.strides])[levels].unsqueeze(1)
    start, end = (scaled - 0.5 if spec.aligned else scaled).split(2, 1)
    side = end - start if spec.aligned else (end - start).clamp(min=1)
    bin_size = side / spec.output_size
    samples = torch.full_like(side, spec.sampling_ratio) if spec.sampling_ratio else bin_size.ceil()
    x, y = zip(start.unbind(1), bin_size.unbind(1), samples.unbind(1), strict=True)
    height, width = grids.float()[levels].unbind(1)
    return Axis(y[0], y[1], y[2], height), Axis(x[0], x[1], x[2], width)


def axis_taps(axis: Axis, bins: int, sample: Tensor) -> tuple[Tensor, Tensor]:
    """The two pixels that each sample reads, and their share of its bin.

    Args:
        sample: [n or 1, S] float32, which samples of each bin. Those past a box's own count weigh nothing.

    Returns:
        pixels: [n, bins, 2S] int64, all inside the level and beside the box.
        weights: [n, bins, 2S] float32.
    """
    start, bin_size, samples, extent = (values[:, None, None] for values in axis)
    sample, count = sample.unsqueeze(1), samples.clamp(min=1)
    first = torch.arange(bins, dtype=torch.float32, device=start.device).unsqueeze(1)
    position = start + first * bin_size + (torch.minimum(sample, count - 1) + 0.5) * bin_size / count
    share = ((position >= -1) & (position <= extent) & (sample < samples)).float() / count
    position = torch.minimum(position.clamp(min=0), extent - 1)
    low = position.floor()
    high, fraction = torch.minimum(low + 1, extent - 1), position - low
    return torch.cat([low, high], 2).long(), torch.cat([(1 - fraction) * share, fraction * share], 2)

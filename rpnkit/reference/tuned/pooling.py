"""RoIAlign as weighted sums of channels-last pixels, which `embedding_bag` reads a whole vector at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rpnkit.reference.pooling import assign_levels
from rpnkit.reference.rows import real_rows
from rpnkit.reference.sampling import Axis, axis_taps, box_axes
from rpnkit.spec import RoiAlignSpec

_CHUNK_VALUES = 1 << 18  # of taps or of pooled values at once, so that each step finds them in the cache

Taps = tuple[Tensor, Tensor]  # pixels and weights, each [n, bins, taps]


def channels_last(feature: Tensor) -> Tensor:
    """`feature` [N, C, H, W] as float32 in the layout that pooling reads. Convert once to pool twice."""
    if feature.dtype == torch.float32 and feature.is_contiguous(memory_format=torch.channels_last):
        return feature
    batch, channels, height, width = feature.shape
    return _empty(batch, height, width, channels).permute(0, 3, 1, 2).copy_(feature)


def multi_level_roi_align(spec: RoiAlignSpec, features: Sequence[Tensor], boxes: Tensor, counts: Tensor) -> Tensor:
    """As `reference.multi_level_roi_align`, for CPU tensors that need no gradient."""
    image, row = real_rows(counts, boxes.shape[1]).nonzero(as_tuple=True)
    boxes, bins, channels = boxes[image, row], spec.output_size, features[0].shape[1]
    levels = assign_levels(spec, boxes)
    axes = box_axes(spec, boxes, levels, torch.tensor([feature.shape[2:] for feature in features]))
    pixels = {n: channels_last(features[n]).permute(0, 2, 3, 1).reshape(-1, channels) for n in levels.unique().tolist()}
    heights, widths = (axis.extent.long()[:, None, None] for axis in axes)
    pooled = _empty(len(boxes), channels, bins * bins)
    for members, (y, y_weights), (x, x_weights) in _alike(axes, levels, bins):
        y = (y + image[members, None, None] * heights[members]) * widths[members]
        # Pair every y tap of a bin with every x tap, in one long last axis: short ones broadcast slowly.
        y_taps, x_taps = y.shape[2], x.shape[2]
        y, y_weights = (t.repeat_interleave(x_taps, 2)[:, :, None] for t in (y.int(), y_weights))
        x, x_weights = (torch.cat([t] * y_taps, 2)[:, None] for t in (x.int(), x_weights))
        step = max(_CHUNK_VALUES // (bins * bins * max(channels, y_taps * x_taps)), 1)
        for level, first, end in _runs(levels[members]):
            for start in range(first, end, step):
                part = slice(start, min(start + step, end))
                taps, weights = (y[part] + x[part]).flatten(0, 2), (y_weights[part] * x_weights[part]).flatten(0, 2)
                sums = embedding_bag(taps, pixels[level], mode="sum", per_sample_weights=weights)
                pooled.index_copy_(0, members[part], sums.view(-1, bins * bins, channels).mT)
    return pooled.unflatten(2, (bins, bins))


def _alike(axes: tuple[Axis, Axis], levels: Tensor, bins: int) -> Iterator[tuple[Tensor, Taps, Taps]]:
    """The boxes in groups that take as many samples, each in the order of `levels`, with their taps along y and x."""
    # Past 4, counts round up to a power of two, which keeps the groups few. The extra samples weigh nothing.
    samples = torch.stack([axis.samples for axis in axes]).clamp(min=1)
    along_y, along_x = torch.where(samples > 4, samples.log2().ceil().exp2(), samples).long()
    by_level = levels.argsort()
    kinds, order = (along_y << 32 | along_x)[by_level].sort(stable=True)
    for kind, first, end in _runs(kinds):
        members = by_level[order[first:end]]
        y, x = (
            axis_taps(Axis(*(values[members] for values in axis)), bins, torch.arange(float(count))[None])
            for axis, count in zip(axes, divmod(kind, 1 << 32), strict=True)
        )
        yield members, y, x


def _runs(ascending: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each value, with where it starts and ends."""
    values, sizes = ascending.unique_consecutive(return_counts=True)
    ends = sizes.cumsum(0)
    return zip(values.tolist(), (ends - sizes).tolist(), ends.tolist(), strict=True)


def _empty(*shape: int) -> Tensor:
    """NumPy asks for huge pages, with which a fresh 69 MB feature map took 12 ms to fill instead of 33."""
    return torch.from_numpy(np.empty(shape, np.float32))

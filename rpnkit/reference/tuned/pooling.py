"""RoIAlign as weighted sums of channels-last pixels, which `embedding_bag` reads a whole vector at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag
from torchvision.ops import roi_align

from rpnkit.reference.pooling import assign_levels
from rpnkit.reference.rows import real_rows
from rpnkit.reference.sampling import Axis, axis_taps, box_axes
from rpnkit.spec import RoiAlignSpec

_CHUNK_VALUES = 1 << 18  # how many taps or pooled values are handled at once, so that they stay in the cache
# Transposing a map of 256x200x336 took 13 ms in pieces of this many pixels, 22 ms whole, and 75 ms in PyTorch.
_TRANSPOSED_PIXELS = 512
_PIXELS_PER_SAMPLE = 4  # transposing this many costs what one sample costs the ordinary operator

Taps = tuple[Tensor, Tensor]  # pixels and weights, each [n, bins, taps]


class Pooling:
    """As `reference.multi_level_roi_align`. It keeps each map that it transposes, so that masks reuse the boxes'."""

    def __init__(self) -> None:
        self._transposed: dict[Tensor, Tensor] = {}

    def __call__(self, spec: RoiAlignSpec, features: Sequence[Tensor], boxes: Tensor, counts: Tensor) -> Tensor:
        image, row = real_rows(counts, boxes.shape[1]).nonzero(as_tuple=True)
        boxes, bins = boxes[image, row], spec.output_size
        levels = assign_levels(spec, boxes)
        axes = box_axes(spec, boxes, levels, torch.tensor([feature.shape[2:] for feature in features]))
        samples = torch.bincount(levels, axes[0].samples * axes[1].samples * bins**2, minlength=len(features))
        pixels = [self._pixels(feature, count) for feature, count in zip(features, samples.tolist(), strict=True)]
        pooled = _empty(len(boxes), features[0].shape[1], bins, bins)
        summed = torch.tensor([level is not None for level in pixels])[levels]
        for level in levels[~summed].unique().tolist():
            here, scale = levels == level, 1 / spec.strides[level]
            rois = torch.cat([image[here, None].float(), boxes[here]], 1)
            pooled[here] = roi_align(features[level].float(), rois, bins, scale, spec.sampling_ratio, spec.aligned)
        heights, widths = (axis.extent.long()[:, None, None] for axis in axes)
        for members, (y, y_weights), x_taps in _by_sample_count(spec, axes, levels, summed.nonzero()[:, 0]):
            y = (y + image[members, None, None] * heights[members]) * widths[members]
            _sum_taps(pooled.flatten(2).numpy(), members, pixels, levels[members], (y, y_weights), x_taps)
        return pooled

    def _pixels(self, feature: Tensor, samples: float) -> Tensor | None:
        """`feature` as float32 [N * H * W, C], or None if so few samples do not pay for that."""
        channels = feature.shape[1]
        if feature.is_contiguous(memory_format=torch.channels_last):
            return feature.permute(0, 2, 3, 1).reshape(-1, channels).float()
        if feature not in self._transposed and samples * _PIXELS_PER_SAMPLE > feature.numel() / channels:
            planes, pixels = feature.float().contiguous().flatten(2), _empty(feature.numel() // channels, channels)
            for source, target in zip(planes.numpy(), pixels.numpy().reshape(len(planes), -1, channels), strict=True):
                for start in range(0, len(target), _TRANSPOSED_PIXELS):
                    part = slice(start, start + _TRANSPOSED_PIXELS)
                    _transpose([source[:, part]], [target[part]])
            self._transposed[feature] = pixels
        return self._transposed.get(feature)


def _sum_taps(
    pooled: NDArray[np.float32], rows: Tensor, pixels: Sequence[Tensor | None], levels: Tensor, y: Taps, x: Taps
) -> None:
    """Fill `rows` of `pooled` [n, C, bins * bins]. Their `levels` ascend."""
    # Pair every y tap of a bin with every x tap, in one long last axis: short ones broadcast slowly.
    (_, channels, cells), along_y, along_x = pooled.shape, y[0].shape[2], x[0].shape[2]
    y_pixels, y_weights = (t.repeat_interleave(along_x, 2)[:, :, None] for t in (y[0].int(), y[1]))
    x_pixels, x_weights = (torch.cat([t] * along_y, 2)[:, None] for t in (x[0].int(), x[1]))
    step = max(_CHUNK_VALUES // (cells * max(channels, along_y * along_x)), 1)
    for level, first, end in _runs(levels):
        table = pixels[level]
        assert table is not None
        for start in range(first, end, step):
            part = slice(start, min(start + step, end))
            taps, weights = y_pixels[part] + x_pixels[part], y_weights[part] * x_weights[part]
            sums = embedding_bag(taps.flatten(0, 2), table, mode="sum", per_sample_weights=weights.flatten(0, 2))
            _transpose(list(sums.view(-1, cells, channels).numpy()), [pooled[row] for row in rows[part].tolist()])


def _by_sample_count(
    spec: RoiAlignSpec, axes: tuple[Axis, Axis], levels: Tensor, rows: Tensor
) -> Iterator[tuple[Tensor, Taps, Taps]]:
    """`rows` in groups with equal sample counts, each sorted by level, with their taps along y and x."""
    samples = torch.stack([axis.samples for axis in axes])
    # Adaptive counts round up to a power of two, which keeps the groups few. The extra samples weigh nothing.
    along_y, along_x = (samples if spec.sampling_ratio else samples.clamp(min=2).log2().ceil().exp2()).long()
    by_level = rows[levels[rows].argsort()]
    kinds, order = (along_y << 32 | along_x)[by_level].sort(stable=True)
    for kind, first, end in _runs(kinds):
        members = by_level[order[first:end]]
        y, x = (
            axis_taps(Axis(*(values[members] for values in axis)), spec.output_size, torch.arange(float(count))[None])
            for axis, count in zip(axes, divmod(kind, 1 << 32), strict=True)
        )
        yield (members, y, x) if spec.sampling_ratio else (members, _merged(*y), _merged(*x))


def _merged(pixels: Tensor, weights: Tensor) -> Taps:
    """One tap a pixel. S adaptive samples are at most a pixel apart, so their 2S taps fall on S + 1 pixels."""
    first, last, span = pixels[..., :1], pixels[..., -1:], pixels.shape[2] // 2 + 1
    places = (pixels - first).clamp(max=span - 1)  # rounding can put a weightless tap one further
    sums = weights.new_zeros(*weights.shape[:2], span).scatter_add_(2, places, weights)
    return torch.minimum(first + torch.arange(span), last), sums


def _runs(ascending: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each value, with where it starts and ends."""
    values, sizes = ascending.unique_consecutive(return_counts=True)
    ends = sizes.cumsum(0)
    return zip(values.tolist(), (ends - sizes).tolist(), ends.tolist(), strict=True)


def _transpose(sources: Sequence[NDArray[np.float32]], targets: Sequence[NDArray[np.float32]]) -> None:
    import cv2  # here, so that the reference's other users do not pay for loading it

    for source, target in zip(sources, targets, strict=True):
        cv2.transpose(source, target)


def _empty(*shape: int) -> Tensor:
    """NumPy asks for huge pages, with which a fresh 69 MB feature map took 12 ms to fill instead of 33."""
    return torch.from_numpy(np.empty(shape, np.float32))

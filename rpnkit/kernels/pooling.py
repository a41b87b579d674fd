"""RoIAlign over a feature pyramid, in one launch."""

from dataclasses import dataclass
from functools import cache

import triton
import triton.language as tl

from rpnkit.kernels.boxes import load_four
from rpnkit.kernels.launch import Geometry, Launch, Shapes, ceil_div
from rpnkit.kernels.tiles import load_tile
from rpnkit.spec import RoiAlignSpec
from rpnkit.spec.coding import as_float32

_CHANNELS = tl.constexpr(32)
_BINS = tl.constexpr(8)  # along each side of a program's share of the output


@dataclass(frozen=True)
class PoolingRules:
    """The part of a spec that is compiled into the kernel."""

    areas: tuple[float, ...]
    pixel_offset: int  # of the sides of those areas
    scales: tuple[float, ...]
    size: int
    samples: int
    aligned: bool
    channels_last: bool


@triton.jit
def _bins(low, high, scale, extent, SPEC: tl.constexpr):
    """Along one axis of the feature map: where the box starts, the size of a bin, and the samples in a bin."""
    shift = 0.5 if SPEC.aligned else 0.0
    start = low * scale - shift
    side = high * scale - shift - start
    step = tl.div_rn(side if SPEC.aligned else tl.maximum(side, 1.0), SPEC.size * 1.0)
    # No box that was clipped to its image has bins twice the size of the map. The bound ends the loops for any other.
    adaptive = tl.ceil(tl.where(step > 0, tl.minimum(step, 2.0 * extent), 0.0)).to(tl.int32)
    return start, step, tl.full([], SPEC.samples, tl.int32) if SPEC.samples else adaptive


@triton.jit
def _tap(start, step, samples, cell, tap, extent, SIZE: tl.constexpr):
    """The pixel, weight and presence of a bin's taps along one axis. Sample s has the taps 2 * s and 2 * s + 1."""
    sample, upper = tap >> 1, tap & 1
    position = start + cell * step + tl.div_rn((sample + 0.5) * step, samples.to(tl.float32))
    cells = tl.where(sample < samples, SIZE, 0)  # Triton 3.9's interpreter cannot `&` a scalar test with a tile
    present = (cell < cells) & (position >= -1) & (position <= extent)
    position = tl.minimum(tl.maximum(position, 0.0), extent - 1.0)
    low = position.to(tl.int32)
    weight = tl.where(upper == 1, position - low, 1 - (position - low))
    return tl.minimum(low + upper, extent - 1), tl.where(present, weight, 0.0), present


@triton.jit
def roi_align(features, boxes, counts, heights, widths, channels, rows, pooled, SPEC: tl.constexpr):
    """pooled [N * rows, channels, P, P], zero for a padding row. Program (box, i, j) owns channel tile i, bin tile j.

    A warp reads 32 taps of one row of the map, four for each of eight bins, so a load touches few cache lines.
    """
    box, image = tl.program_id(0).to(tl.int64), tl.program_id(0) // rows
    x1, y1, x2, y2 = load_four(boxes + 4 * box, 1, True)
    feature, height, width, scale = features[0], heights[0], widths[0], tl.full([], SPEC.scales[0], tl.float32)
    for level in tl.static_range(1, len(features)):
        if (x2 - x1 + SPEC.pixel_offset) * (y2 - y1 + SPEC.pixel_offset) >= SPEC.areas[level - 1]:
            feature, height, width = features[level], heights[level], widths[level]
            scale = tl.full([], SPEC.scales[level], tl.float32)
    left, step_x, samples_x = _bins(x1, x2, scale, width, SPEC)
    top, step_y, samples_y = _bins(y1, y2, scale, height, SPEC)
    samples_x = tl.where(tl.program_id(0) % rows < tl.load(counts + image), samples_x, 0)

    tiles = (SPEC.size + _BINS - 1) // _BINS
    first_channel, channel = tl.program_id(1) * _CHANNELS, tl.arange(0, _CHANNELS)[:, None, None]
    last = channels - 1 - first_channel
    bin_y = tl.program_id(2) // tiles * _BINS + tl.arange(0, _BINS)[None, :, None]
    first_x, lane = tl.program_id(2) % tiles * _BINS, tl.arange(0, 4 * _BINS)[None, None, :]
    plane = height.to(tl.int64) * width
    feature += image * plane * channels + (first_channel if SPEC.channels_last else first_channel * plane)
    total = tl.full([_CHANNELS, _BINS, 4 * _BINS], 0, tl.float32)
    tap_x = 0
    while tap_x < 2 * samples_x:
        x, weight_x, has_x = _tap(left, step_x, samples_x, first_x + lane // 4, tap_x + lane % 4, width, SPEC.size)
        tap_y = 0
        while tap_y < 2 * samples_y:
            y, weight_y, has_y = _tap(top, step_y, samples_y, bin_y, tap_y, height, SPEC.size)
            pixel = y * width + x
            if SPEC.channels_last:
                taps = feature + pixel.to(tl.int64) * channels + channel
                values = tl.load(taps, mask=has_y & has_x & (channel <= last), other=0.0)
            else:  # a thread reads many channels, and to repeat the last costs less than a test for each
                values = load_tile(feature + pixel + tl.minimum(channel, last) * (height * width), has_y & has_x, 0.0)
            total = tl.fma(values.to(tl.float32), weight_y * weight_x, total)
            tap_y += 1
        tap_x += 4

    mean = tl.sum(tl.reshape(total, [_CHANNELS, _BINS, _BINS, 4]), 3) * (1 / tl.maximum(samples_x * samples_y, 1))
    bin_x = first_x + tl.arange(0, _BINS)[None, None, :]
    target = pooled + (box * channels + first_channel) * (SPEC.size * SPEC.size)
    target += (channel * SPEC.size + bin_y) * SPEC.size + bin_x
    tl.store(target, mean, mask=(channel <= last) & (bin_y < SPEC.size) & (bin_x < SPEC.size))


@cache
def pooling_chain(spec: RoiAlignSpec, channels_last: bool = False) -> tuple[Launch, ...]:
    """From "features_0" and on, "boxes" [N, R, 4] and "counts" to "pooled"."""
    features, size = tuple(f"features_{level}" for level in range(len(spec.strides))), spec.output_size
    scales = tuple(as_float32(1 / stride) for stride in spec.strides)
    rules = PoolingRules(
        spec.level_areas, spec.pixel_offset, scales, size, spec.sampling_ratio, spec.aligned, channels_last
    )

    def geometry(shapes: Shapes) -> Geometry:
        (batch, rows, _), channels = shapes["boxes"], shapes[features[0]][1]
        heights, widths = (tuple(shapes[name][axis] for name in features) for axis in (2, 3))
        grid = (batch * rows, ceil_div(channels, _CHANNELS.value), ceil_div(size, _BINS.value) ** 2)
        return Geometry(grid, (heights, widths, channels, rows), ((batch * rows, channels, size, size),))

    return (
        Launch(roi_align, (features, "boxes", "counts"), {"pooled": "float32"}, geometry, {"SPEC": rules}, warps=8),
    )

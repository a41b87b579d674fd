"""Box arithmetic on the device, in the order of `reference.boxes`. A box is a tuple of four tensors."""

import math

import numpy as np
import triton
import triton.language as tl

from rpnkit.kernels.launch import INTERPRETED

INF = tl.constexpr(math.inf)
_FMA_ROUNDS_TWICE = tl.constexpr(INTERPRETED)


@triton.jit
def load_four(first, step, mask):
    return (
        tl.load(first, mask=mask, other=0.0).to(tl.float32),
        tl.load(first + step, mask=mask, other=0.0).to(tl.float32),
        tl.load(first + 2 * step, mask=mask, other=0.0).to(tl.float32),
        tl.load(first + 3 * step, mask=mask, other=0.0).to(tl.float32),
    )


@triton.jit
def store_box(first, box, mask):
    for corner in tl.static_range(4):
        tl.store(first + corner, box[corner], mask=mask)


@triton.jit
def decode_and_test(anchor, delta, image_size, SPEC: tl.constexpr):
    """The clipped box, and whether it passes the dialect's filters. `image_size` points to (height, width)."""
    x1, x2, x_passes = _decode_axis(anchor, delta, tl.load(image_size + 1), SPEC, 0)
    y1, y2, y_passes = _decode_axis(anchor, delta, tl.load(image_size), SPEC, 1)
    return (x1, y1, x2, y2), x_passes & y_passes


@triton.jit
def _decode_axis(anchor, delta, extent, SPEC: tl.constexpr, AXIS: tl.constexpr):
    low, high = anchor[AXIS], anchor[AXIS + 2]
    shift = tl.div_rn(delta[AXIS], SPEC.coding.weights[AXIS]) + SPEC.coding.means[AXIS]
    scale = tl.div_rn(delta[AXIS + 2], SPEC.coding.weights[AXIS + 2]) + SPEC.coding.means[AXIS + 2]
    passes = scale == scale  # the GPU's minimum and maximum do not pass a NaN on
    if SPEC.coding.dialect.scale_min is not None:
        scale = tl.maximum(scale, SPEC.coding.dialect.scale_min)
    if SPEC.coding.dialect.scale_max is not None:
        scale = tl.minimum(scale, SPEC.coding.dialect.scale_max)
    size = high - low + SPEC.coding.dialect.pixel_offset
    centre = (low + high) * 0.5 if SPEC.coding.dialect.midpoint_centre else low + 0.5 * size
    centre = shift * size + centre
    # The float32 exp is an approximation, off by enough to move a large box by a thousandth of a pixel.
    half = 0.5 * (tl.exp(scale.to(tl.float64)).to(tl.float32) * size)
    low, high = centre - half, centre + half - SPEC.coding.dialect.corner_offset
    if SPEC.coding.dialect.drops_non_finite:
        passes &= (tl.abs(low) < INF) & (tl.abs(high) < INF)
    else:
        passes &= (low == low) & (high == high)
    limit = extent.to(tl.float32) - SPEC.coding.dialect.pixel_offset
    low, high = tl.minimum(tl.maximum(low, 0.0), limit), tl.minimum(tl.maximum(high, 0.0), limit)
    if SPEC.coding.min_side is not None:
        passes &= high - low + SPEC.coding.dialect.pixel_offset >= SPEC.coding.min_side
    return low, high, passes


def rounding_margin(threshold: float) -> float:
    """Half the gap above the float32 `threshold`: a quotient beyond their sum is rounded to more than `threshold`."""
    margin = float(np.spacing(np.float32(threshold))) / 2
    return margin if margin >= np.finfo(np.float32).tiny else 0.0


@triton.jit
def load_compared(first, mask, RULE: tl.constexpr):
    """Boxes whose ordinary IoU is the dialect's. One that is masked is empty, so it overlaps nothing."""
    x1, y1, x2, y2 = load_four(first, 1, mask)
    if RULE.offset:
        offset = tl.where(mask, RULE.offset, 0)
        x2, y2 = tl.maximum(x2 + offset, x1), tl.maximum(y2 + offset, y1)
    return x1, y1, x2, y2


@triton.jit
def overlaps(first, second, RULE: tl.constexpr):
    """Whether the IoU of two boxes, which broadcast, is above the rule's threshold."""
    ax1, ay1, ax2, ay2 = first
    bx1, by1, bx2, by2 = second
    # A negative height needs no clamp: it makes `shared` negative, which is above no threshold.
    shared = tl.maximum(tl.minimum(ax2, bx2) - tl.maximum(ax1, bx1), 0.0) * (
        tl.minimum(ay2, by2) - tl.maximum(ay1, by1)
    )
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
    # This is `shared / union > threshold` to the last bit, with no division: near the threshold the excess is exact.
    threshold = tl.full([], RULE.threshold, tl.float32)
    if _FMA_ROUNDS_TWICE:
        excess = (shared.to(tl.float64) - union.to(tl.float64) * threshold).to(tl.float32)
    else:
        excess = tl.fma(union, -threshold, shared)
    return excess > union * RULE.margin

"""How far rounding may move a result. docs/parity.md sets what was measured beside each limit."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.findings import Tolerance
from rpnkit.spec.record import Record

MAX_ROUGHNESS = 8.0  # past this a model is unstable, and wider limits would hide real faults

CONTRACT = Tolerance(name="exact", box_px=1e-3, score=1e-5)
FP32 = Tolerance(
    name="fp32",
    box_px=0.002,
    box_share=3e-5,
    score=2e-6,
    logit=0.001,
    mask=0.002,
    mask_mean=1e-4,
    iou=1e-4,
    objectness=5e-4,
    network=2e-4,
    allowance=5e-4,
)
FP16 = Tolerance(
    name="fp16",
    box_px=0.2,
    box_share=0.003,
    score=1e-4,
    logit=0.1,
    mask=0.15,
    mask_mean=0.008,
    iou=0.01,
    objectness=0.03,
    network=0.02,
    allowance=0.002,
)
TOLERANCES = {"fp32": FP32, "fp16": FP16, "tf32": FP16.replace(name="tf32")}  # the last two both keep 10 bits
# With no near misses to ask, the proposals that 10 bits of mantissa flip are all without a witness.
_ALLOWANCE_WITHOUT_NEAR_MISSES = 0.02
_ERRORS = ("box_px", "box_share", "score", "logit", "mask", "mask_mean", "iou", "objectness", "network")


class Rounding(Record):
    """How the reference's own networks round."""

    roughness: Annotated[float, Field(ge=1, le=MAX_ROUGHNESS)] = 1.0  # times as much as the limits were set for
    arithmetic: Literal["fp32", "tf32"] = "fp32"  # in which the reference itself ran


def tolerance_for(arithmetic: str, rounding: Rounding | None) -> Tolerance:
    """The limits for a model that computes in `arithmetic`. A saved reference of format 1 has no `rounding`."""
    tolerance = TOLERANCES[arithmetic]
    if rounding is None:
        return tolerance if tolerance == FP32 else tolerance.replace(allowance=_ALLOWANCE_WITHOUT_NEAR_MISSES)
    if tolerance == FP32:
        tolerance = TOLERANCES[rounding.arithmetic]
    return tolerance.replace(**{key: getattr(tolerance, key) * rounding.roughness for key in _ERRORS})


def box_limits(boxes: Array, tolerance: Tolerance) -> Array:
    """[...]: how far any corner of `boxes` [..., 4] may be off. Far from the origin, float32 itself is coarse."""
    longer_side = (boxes[..., 2:] - boxes[..., :2]).max(-1)
    float32_steps = 4 * np.spacing(np.abs(boxes).max(-1).astype(np.float32))
    return np.maximum(tolerance.box_px + tolerance.box_share * longer_side, float32_steps)


def score_limits(scores: Array, tolerance: Tolerance) -> Array:
    """Networks round logits, so a score near 0 or 1 moves less than one near a half."""
    return tolerance.score + tolerance.logit * np.abs(scores * (1 - scores))


def objectness_limits(logits: Array, tolerance: Tolerance) -> Array:
    """Rounding is relative, so large logits move more."""
    return tolerance.objectness * (1 + np.abs(logits.clip(-100, 100)) / 3)

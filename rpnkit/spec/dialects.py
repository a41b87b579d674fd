"""How each framework computes its proposals and detections. No other code tests a dialect's name."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import AfterValidator

from rpnkit.errors import unknown_name

SCALE_LIMIT = math.log(1000 / 16)


@dataclass(frozen=True)
class SecondStage:
    """The rules of a framework's box and mask heads."""

    background_first: bool  # otherwise the background is the last class, and has no deltas
    min_side: float | None  # a detection needs both sides at least this long
    level_epsilon_inside: float  # level = floor(canonical + log2(side / size + inside) + outside)
    level_epsilon_outside: float
    mask_paste: Literal["resize", "sample"]
    drops_empty_after_rescale: bool
    keypoint_rule: Literal["visible", "scored"] = "visible"
    levels_from_finest: bool = False  # the finest map is level 0, whatever its stride; otherwise level = log2(stride)


@dataclass(frozen=True)
class Dialect:
    """One row of the table in docs/dialects.md."""

    # Anchors
    anchor_rule: Literal["pixel", "rounded", "area", "scaled"]
    anchor_base: int | None = None  # the "pixel" rule's base size; None is the level's stride
    truncates_anchors: bool = False
    strides_from_grid: bool = False  # padded size // grid size on each axis, not the nominal stride
    # Ranking
    top_k: Literal["first", "after_size_test", "never"] = "first"
    top_k_optional: bool = False  # a pre_nms_top_n of 0 or less means no limit
    # Decoding
    pixel_offset: int = 0  # a side is x2 - x1 + this, and x is clipped to width - this
    corner_offset: int = 0  # taken from the decoded x2 and y2
    midpoint_centre: bool = False  # (x1 + x2) / 2 rather than x1 + side / 2; they round differently
    scale_min: float | None = None
    scale_max: float | None = None
    # Filtering
    size_test: Literal[">=", ">"] | None = ">="
    drops_non_finite: bool = False
    # Suppression
    nms: Literal["always", "if_positive", "never"] = "always"
    iou_offset: int = 0
    separate_caps: bool = False  # the per-level cap and the merge cap are two settings
    second_stage: SecondStage | None = None


_TF = Dialect("pixel", anchor_base=16, top_k_optional=True, pixel_offset=1, size_test=None, iou_offset=1)

DIALECTS = {
    "maskrcnn-benchmark": Dialect(
        "pixel",
        pixel_offset=1,
        corner_offset=1,
        scale_max=SCALE_LIMIT,
        nms="if_positive",
        iou_offset=1,
        separate_caps=True,
        second_stage=SecondStage(
            background_first=True,
            min_side=None,
            level_epsilon_inside=1e-6,
            level_epsilon_outside=0.0,
            mask_paste="resize",
            drops_empty_after_rescale=False,
        ),
    ),
    "tf-faster-rcnn": _TF,
    "tf-faster-rcnn-graph": replace(_TF, truncates_anchors=True, top_k="never", iou_offset=0),
    "tf-faster-rcnn-top": replace(_TF, top_k_optional=False, nms="never"),
    "py-faster-rcnn": replace(_TF, top_k="after_size_test", size_test=">="),
    "torchvision": Dialect(
        "rounded",
        strides_from_grid=True,
        scale_max=SCALE_LIMIT,
        second_stage=SecondStage(
            background_first=True,
            min_side=1e-2,
            level_epsilon_inside=0.0,
            level_epsilon_outside=1e-6,
            mask_paste="resize",
            drops_empty_after_rescale=False,
        ),
    ),
    "detectron2": Dialect(
        "area",
        scale_max=SCALE_LIMIT,
        size_test=">",
        drops_non_finite=True,
        second_stage=SecondStage(
            background_first=False,
            min_side=None,
            level_epsilon_inside=1e-8,
            level_epsilon_outside=0.0,
            mask_paste="sample",
            drops_empty_after_rescale=True,
            keypoint_rule="scored",
        ),
    ),
    "mmdetection": Dialect(
        "scaled",
        top_k_optional=True,
        midpoint_centre=True,
        scale_min=-SCALE_LIMIT,
        scale_max=SCALE_LIMIT,
        size_test=">",
        second_stage=SecondStage(
            background_first=False,
            min_side=None,
            level_epsilon_inside=1e-6,
            level_epsilon_outside=0.0,
            mask_paste="sample",
            drops_empty_after_rescale=False,
            levels_from_finest=True,
        ),
    ),
}


def _known(name: str) -> str:
    if name not in DIALECTS:
        raise ValueError(unknown_name("dialect", name, DIALECTS))
    return name


DialectName = Annotated[str, AfterValidator(_known)]

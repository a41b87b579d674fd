"""The specs of a detector's stages after the proposals."""

from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Field

from rpnkit.spec import limits
from rpnkit.spec.coding import BoxCoding, as_float32
from rpnkit.spec.dialects import DIALECTS, DialectName, SecondStage
from rpnkit.spec.proposals import Stride
from rpnkit.spec.record import Fraction, Integer, Number, Positive, Record


def _has_second_stage(name: str) -> str:
    if DIALECTS[name].second_stage is None:
        raise ValueError(f"{name} is supported up to its proposals only.")
    return name


class _SecondStageSpec(Record):
    dialect: Annotated[DialectName, AfterValidator(_has_second_stage)]

    @property
    def rules(self) -> SecondStage:
        rules = DIALECTS[self.dialect].second_stage
        assert rules is not None
        return rules

    @property
    def pixel_offset(self) -> int:
        """A box's side is x2 - x1 + this."""
        return DIALECTS[self.dialect].pixel_offset


class RoiAlignSpec(_SecondStageSpec):
    """Pooling each box from the pyramid level that suits its size."""

    features: tuple[Annotated[Integer, Field(ge=0)], ...]  # which of the backbone's outputs, finest first
    strides: Annotated[tuple[Stride, ...], Field(min_length=1, max_length=limits.MAX_LEVELS)]
    output_size: Annotated[Integer, Field(ge=1, le=256)]
    sampling_ratio: Annotated[Integer, Field(ge=0, le=64)]  # 0 is ceil(box side / output size) samples a bin
    aligned: bool
    canonical_size: Positive = 224.0
    canonical_level: Integer = 4

    @property
    def level_areas(self) -> tuple[float, ...]:
        """A box is pooled from level i, where i counts the values here that its float32 area reaches.

        Comparing areas gives the same level on every backend, which a square root and a logarithm would not.
        """
        first = 0 if self.rules.levels_from_finest else self.strides[0].bit_length() - 1
        return tuple(_least_area(self, first + i) for i in range(1, len(self.strides)))


@lru_cache(maxsize=256)
def _least_area(spec: RoiAlignSpec, level: int) -> float:
    """Bisect the float32 values, which order as their bits do, on the framework's own formula."""
    single, rules = np.float32, spec.rules
    low, high = 1, int(single(np.inf).view(np.int32))
    while low < high:
        middle = (low + high) // 2
        ratio = np.sqrt(np.int32(middle).view(single)) / single(spec.canonical_size)
        octaves = single(np.log2(np.float64(ratio + single(rules.level_epsilon_inside))))
        if single(spec.canonical_level) + octaves + single(rules.level_epsilon_outside) >= level:
            high = middle
        else:
            low = middle + 1
    return float(np.int32(low).view(single))


class _BoxHeadSpec(_SecondStageSpec):
    """How to read one box head's outputs."""

    num_classes: Annotated[Integer, Field(ge=1, le=limits.MAX_CLASSES)]  # without the background
    box_weights: tuple[Positive, Positive, Positive, Positive] = (10.0, 10.0, 5.0, 5.0)
    class_agnostic_boxes: bool = False  # the head gives 4 deltas a proposal, not 4 a class

    @property
    def first_label(self) -> int:
        """The first real class's label, which is also its column among the logits and the groups of deltas."""
        return int(self.rules.background_first)


class RefineSpec(_BoxHeadSpec):
    """From one box head of a cascade to the boxes that the next one pools."""

    @property
    def coding(self) -> BoxCoding:
        return BoxCoding(DIALECTS[self.dialect], self.box_weights)


class ScoreSpec(Record):
    """From the logits of one or more box heads to each class's probability."""

    activation: Literal["softmax", "sigmoid"] = "softmax"
    average: Literal["logits", "probabilities"] = "probabilities"  # over the heads: before or after the activation


class DetectionSpec(_BoxHeadSpec):
    """From the last box head's outputs to the final boxes."""

    score_thresh: Annotated[Number, Field(le=1)] = 0.05  # a detection scores strictly more
    nms_thresh: Fraction = 0.5
    nms_inclusive: bool = False  # an IoU that equals the threshold suppresses too
    max_detections: Annotated[Integer, Field(ge=1, le=limits.MAX_K)] = 100
    takes_probabilities: bool = False  # from a `class_scores` step; otherwise it takes logits, and their softmax

    @property
    def coding(self) -> BoxCoding:
        min_side = None if self.rules.min_side is None else as_float32(self.rules.min_side)
        return BoxCoding(DIALECTS[self.dialect], self.box_weights, min_side=min_side)

    @property
    def iou_offset(self) -> int:
        return DIALECTS[self.dialect].iou_offset

    @property
    def iou_threshold(self) -> float:
        """A box is suppressed by an IoU above this, so 1 suppresses nothing."""
        if DIALECTS[self.dialect].nms == "if_positive" and self.nms_thresh <= 0:
            return 1.0
        return as_float32(self.nms_thresh, steps=-1 if self.nms_inclusive and self.nms_thresh > 0 else 0)

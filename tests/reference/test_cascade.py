"""The cascade's two operations and the second stage's pixel conventions, on numbers worked out by hand."""

import math

import pytest
import torch

from rpnkit.reference import select_detections
from rpnkit.reference.cascade import class_probabilities, refine_boxes
from rpnkit.reference.pooling import assign_levels
from rpnkit.spec import DetectionSpec, RefineSpec, RoiAlignSpec, ScoreSpec

SIZES = torch.tensor([[100, 200]], dtype=torch.int32)


def test_a_box_moves_by_its_best_real_class_and_is_clipped():
    spec = RefineSpec(dialect="mmdetection", num_classes=2)
    boxes = torch.tensor([[[10.0, 10, 30, 50], [180, 10, 200, 50], [10, 10, 30, 50], [10, 10, 30, 50]]])
    logits = torch.tensor([[[0.0, 1, 9], [1, 1, 9], [1, 0, 0], [1, 0, 0]]])  # the background is last
    half_right, half_down = [5.0, 0, 0, 0], [0.0, 5, 0, 0]
    deltas = torch.tensor([[half_right + half_down] * 4])
    deltas[0, 2, 0] = torch.nan
    moved = refine_boxes(spec, boxes, torch.tensor([3]), logits, deltas, SIZES)
    assert moved[0].tolist() == [[10, 30, 30, 70], [190, 10, 200, 50], [0, 0, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"average": "logits"}, 3 / 4),
        ({"average": "probabilities"}, (1 / 2 + 9 / 10) / 2),
        ({"average": "logits", "activation": "sigmoid"}, 6 / 7),
    ],
)
def test_heads_are_averaged_before_or_after_the_activation(settings, expected):
    logits = [torch.tensor([[odds, 2.0]]).log() for odds in (2.0, 18.0)]
    assert class_probabilities(ScoreSpec(**settings), *logits)[0, 0].item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"dialect": "torchvision", "nms_thresh": 0.45}, 2),  # their IoU is 4 / 9
        ({"dialect": "maskrcnn-benchmark", "nms_thresh": 0.45}, 1),  # counting both ends it is 5 / 10
        ({"dialect": "maskrcnn-benchmark", "nms_thresh": 0.5}, 2),
        ({"dialect": "maskrcnn-benchmark", "nms_thresh": 0.5, "nms_inclusive": True}, 1),
        ({"dialect": "maskrcnn-benchmark", "nms_thresh": 0}, 2),  # which turns its NMS off
    ],
)
def test_nms_counts_pixels_as_the_dialect_does(settings, kept):
    spec = DetectionSpec(num_classes=1, **settings)
    proposals = torch.tensor([[[0.0, 0, 9, 9], [0, 0, 4, 9]]])
    logits = torch.tensor([[[0.0, 2], [0, 1]]])
    boxes, *_, counts = select_detections(spec, proposals, torch.tensor([2]), logits, torch.zeros(1, 2, 8), SIZES)
    assert boxes[0, : counts[0]].tolist() == proposals[0, :kept].tolist()


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({"dialect": "maskrcnn-benchmark"}, lambda side: 4 + math.log2((side + 1) / 224 + 1e-6) - 3),
        (
            {"dialect": "mmdetection", "canonical_size": 56, "canonical_level": 0},
            lambda side: math.log2(side / 56 + 1e-6),
        ),
    ],
)
def test_levels_follow_the_dialects_formula(settings, formula):
    spec = RoiAlignSpec(
        features=range(3), strides=[8, 16, 32], output_size=7, sampling_ratio=2, aligned=False, **settings
    )
    sides = range(1, 600)
    levels = assign_levels(spec, torch.tensor([[0.0, 0, side, side] for side in sides]))
    assert levels.tolist() == [min(max(math.floor(formula(side)), 0), 2) for side in sides]

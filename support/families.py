"""A narrow detector of each family, made straight from steps, for testing each operation on each backend."""

import torch
from torch import nn

from rpnkit.reference import Detector
from rpnkit.spec import (
    DetectionSpec,
    ModelSpec,
    ProposalSpec,
    RefineSpec,
    RoiAlignSpec,
    ScoreSpec,
    standard_steps,
)

CLASSES, KEYPOINTS, _WIDTH, _BINS = 3, 5, 8, 4


class _Backbone(nn.Module):
    def __init__(self, strides):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(3, _WIDTH, stride, stride) for stride in strides)

    def forward(self, images):
        return [level(images) for level in self.levels]


class _RpnHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.objectness, self.deltas = nn.Conv2d(_WIDTH, 3, 1), nn.Conv2d(_WIDTH, 12, 1)

    def forward(self, features):
        return [self.objectness(level) for level in features], [self.deltas(level) for level in features]


class _BoxHead(nn.Module):
    def __init__(self, trunk, groups):
        super().__init__()
        self.trunk = trunk
        self.logits, self.deltas = (nn.Linear(_WIDTH * _BINS**2, size) for size in (CLASSES + 1, 4 * groups))

    def forward(self, pooled):
        hidden = 20 * self.trunk(pooled).flatten(1)
        return self.logits(hidden), self.deltas(hidden)


def cascade(dialect="mmdetection", scoring=None):
    """Three box heads, of which the second has a box for each class; two mask heads; and keypoints."""
    head = {"dialect": dialect, "num_classes": CLASSES}
    refinements = [RefineSpec(**head, class_agnostic_boxes=True), RefineSpec(**head, box_weights=(20, 20, 10, 10))]
    return _detector(dialect, (4, 8), refinements, scoring or ScoreSpec(average="logits"), 2, keypoints=True)


def c4(dialect="maskrcnn-benchmark"):
    """One level, with one trunk under both the box head and the mask head."""
    return _detector(dialect, (8,), [], None, 1, keypoints=False)


def inputs(sizes=((64, 96), (50, 70)), seed=0):
    """(images, image_sizes), padded to the first of `sizes`."""
    images = torch.randn(len(sizes), 3, *sizes[0], generator=torch.Generator().manual_seed(seed))
    return images, torch.tensor(sizes, dtype=torch.int32)


def _detector(dialect, strides, refinements, scoring, mask_heads, keypoints):
    proposals = ProposalSpec.from_dict(
        {
            "dialect": dialect,
            "strides": strides,
            "anchor_sizes": [[4 * stride] for stride in strides],
            "aspect_ratios": [0.5, 1, 2],
            "pre_nms_top_n": 60,
            "post_nms_top_n": 30,
            "fpn_post_nms_top_n": 30,
            "nms_thresh": 0.7,
            "min_size": 0,
        }
    )
    pooling = RoiAlignSpec(
        dialect=dialect,
        features=range(len(strides)),
        strides=strides,
        output_size=_BINS,
        sampling_ratio=0,
        aligned=dialect != "maskrcnn-benchmark",
        canonical_size=12,
        canonical_level=0 if dialect == "mmdetection" else 2,
    )
    detections = DetectionSpec(dialect=dialect, num_classes=CLASSES, max_detections=12)
    steps = standard_steps(
        proposals,
        pooling,
        detections,
        pooling,
        keypoint_pooling=pooling if keypoints else None,
        refinements=refinements,
        scoring=scoring,
        mask_heads=mask_heads,
    )
    labels = CLASSES + detections.first_label
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        trunk = nn.Conv2d(_WIDTH, _WIDTH, 1)
        networks = {"backbone": _Backbone(strides), "rpn_head": _RpnHead()}
        for name, spec in zip(("box_head", "box_head_2", "box_head_3"), (*refinements, detections), strict=False):
            networks[name] = _BoxHead(trunk, 1 if spec.class_agnostic_boxes else labels)
        for name, channels in (("mask_head", labels), ("mask_head_2", labels), ("keypoint_head", KEYPOINTS)):
            networks[name] = nn.Sequential(trunk, nn.ConvTranspose2d(_WIDTH, channels, 2, 2))
    return Detector(ModelSpec(steps=steps), networks).eval()

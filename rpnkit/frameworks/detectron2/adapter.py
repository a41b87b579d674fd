"""A live detectron2 GeneralizedRCNN or ProposalNetwork, read into specs and plain networks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from detectron2.modeling import ProposalNetwork, StandardROIHeads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import BaseMaskRCNNHead, FastRCNNOutputLayers
from torch import Tensor, nn

from rpnkit.frameworks.detectron2.replaced import overrides_in
from rpnkit.frameworks.live.customised import Override
from rpnkit.frameworks.live.refusals import PROPOSALS_ROUTE, per_channel, refuse, require_scale_limit, square_side
from rpnkit.reference import Detector
from rpnkit.spec import DetectionSpec, ModelSpec, PreprocessSpec, ProposalSpec, RoiAlignSpec, standard_steps

_DIALECT = "detectron2"


@dataclass(frozen=True)
class Layout:
    """What is read from the model's tensors, and so only once."""

    anchor_sizes: list[list[float]]
    aspect_ratios: list[list[float]]
    preprocess: PreprocessSpec
    proposals_only: bool
    overrides: list[Override]


class Features(nn.Module):
    """A detectron2 backbone, giving a list."""

    def __init__(self, network: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.network(images)
        return [features[name] for name in self.names]


class RpnHead(nn.Module):
    def __init__(self, network: nn.Module, features: list[int]) -> None:
        super().__init__()
        self.network, self.features = network, features

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return self.network([features[i] for i in self.features])


class MaskLayers(nn.Module):
    """A mask head without the part of its `forward` that handles Instances."""

    def __init__(self, network: BaseMaskRCNNHead) -> None:
        super().__init__()
        self.network = network

    def forward(self, pooled: Tensor) -> Tensor:
        return self.network.layers(pooled)


def input_settings(model: nn.Module) -> dict[str, Any]:
    """detectron2 resizes outside the model, so these are its defaults unless a config or `--set` says otherwise."""
    order = getattr(model, "input_format", None) or "BGR"
    return {"INPUT.MIN_SIZE_TEST": 800, "INPUT.MAX_SIZE_TEST": 1333, "INPUT.FORMAT": order}


def examine(model: Any, proposals_only: bool, inputs: dict[str, Any]) -> Layout:
    """Refuse what our stages would not reproduce, and read the anchors and the pre-processing."""
    proposals_only = proposals_only or isinstance(model, ProposalNetwork)
    overrides = overrides_in(model, proposals_only)
    scale_limit = model.proposal_generator.box2box_transform.scale_clamp
    require_scale_limit("proposal_generator.box2box_transform.scale_clamp", scale_limit)
    if not proposals_only:
        _check_second_stage(model.roi_heads)
    generator = model.proposal_generator.anchor_generator
    levels = [_sizes_and_ratios(generator, cell) for cell in generator.cell_anchors]
    sizes, ratios = (list(part) for part in zip(*levels, strict=True))
    return Layout(sizes, ratios, _preprocess(model, inputs), proposals_only, overrides)


def wire(model: Any, layout: Layout) -> Detector:
    """A Detector around the very modules of `model`, with its present settings."""
    rpn, heads = model.proposal_generator, None if layout.proposals_only else model.roi_heads
    used = {*rpn.in_features}
    if heads is not None:
        used |= {*heads.box_in_features, *(heads.mask_in_features if heads.mask_on else ())}
    shapes = model.backbone.output_shape()
    names = sorted((name for name in shapes if name in used), key=lambda name: shapes[name].stride)
    networks: dict[str, nn.Module] = {
        "backbone": Features(model.backbone, names),
        "rpn_head": RpnHead(rpn.rpn_head, [names.index(name) for name in rpn.in_features]),
    }
    specs: dict[str, Any] = {}
    if heads is not None:
        specs["box_pooling"] = _pooling("roi_heads.box_pooler", heads.box_pooler, heads.box_in_features, names)
        specs["detections"] = _detections(heads.box_predictor)
        networks["box_head"] = nn.Sequential(heads.box_head, heads.box_predictor)
        if heads.mask_on:
            specs["mask_pooling"] = _pooling("roi_heads.mask_pooler", heads.mask_pooler, heads.mask_in_features, names)
            networks["mask_head"] = MaskLayers(heads.mask_head)
    steps = standard_steps(_proposals(rpn, layout), **specs)
    return Detector(ModelSpec(steps=steps, preprocess=layout.preprocess), networks)


def _check_second_stage(heads: StandardROIHeads) -> None:
    if heads.keypoint_on:
        refuse("the keypoint head", PROPOSALS_ROUTE)
    predictor = heads.box_predictor
    if getattr(predictor, "use_sigmoid_ce", False):  # in releases after 0.6
        refuse("sigmoid class scores (USE_SIGMOID_CE)", PROPOSALS_ROUTE)
    require_scale_limit(
        "roi_heads.box_predictor.box2box_transform.scale_clamp", predictor.box2box_transform.scale_clamp
    )


def _sizes_and_ratios(generator: DefaultAnchorGenerator, cell: Tensor) -> tuple[list[float], list[float]]:
    """The generator keeps only its float32 anchors. Find the shortest decimals that give those back."""
    corners = cell.double().cpu().numpy()
    widths, heights = (corners[:, 2:] - corners[:, :2]).T
    sizes, ratios = np.sqrt(widths * heights), heights / widths
    per_size = len(list(takewhile(lambda size: math.isclose(size, sizes[0], rel_tol=1e-5), sizes)))

    def rounded(digits: int) -> tuple[list[float], list[float]]:
        first, second = ([float(f"{v:.{digits}g}") for v in part] for part in (sizes[::per_size], ratios[:per_size]))
        return first, second

    def error(digits: int) -> float:
        anchors = DefaultAnchorGenerator.generate_cell_anchors(generator, *rounded(digits)).numpy()
        return float(np.abs(anchors - corners).max()) if anchors.shape == corners.shape else math.inf

    best = min(range(1, 11), key=error)
    if not error(best) < 1e-3:
        refuse("anchors that are not every size at every aspect ratio", "They must be float32, and as generated.")
    return rounded(best)


def _preprocess(model: Any, inputs: dict[str, Any]) -> PreprocessSpec:
    mean, std = (per_channel(name, _decimals(getattr(model, name))) for name in ("pixel_mean", "pixel_std"))
    if getattr(model.backbone, "padding_constraints", {}).get("square_size"):  # in releases after 0.6
        refuse("a backbone that pads every photo to one square", "It must take any multiple of its stride.")
    return PreprocessSpec.from_dict(
        {
            "resize": "pillow-bilinear",
            "min_size": inputs["INPUT.MIN_SIZE_TEST"],
            "max_size": inputs["INPUT.MAX_SIZE_TEST"],
            "channel_order": inputs["INPUT.FORMAT"],
            "pixel_scale": 1.0,
            "mean": mean,
            "std": std,
            "size_divisible": max(model.backbone.size_divisibility, 1),
        }
    )


def _decimals(values: Tensor) -> list[float]:
    """The shortest decimals that give these float32 values back."""
    return [float(str(value)) for value in values.flatten().float().cpu().numpy()]


def _proposals(rpn: RPN, layout: Layout) -> ProposalSpec:
    ratios = layout.aspect_ratios
    return ProposalSpec.from_dict(
        {
            "dialect": _DIALECT,
            "strides": rpn.anchor_generator.strides,
            "anchor_sizes": layout.anchor_sizes,
            "aspect_ratios": ratios[0] if all(level == ratios[0] for level in ratios) else ratios,
            "anchor_offset": rpn.anchor_generator.offset,
            "pre_nms_top_n": rpn.pre_nms_topk[False],
            "post_nms_top_n": rpn.post_nms_topk[False],
            "fpn_post_nms_top_n": rpn.post_nms_topk[False],
            "nms_thresh": rpn.nms_thresh,
            "min_size": rpn.min_box_size,
            "box_weights": rpn.box2box_transform.weights,
        }
    )


def _pooling(name: str, pooler: ROIPooler, features: list[str], names: list[str]) -> RoiAlignSpec:
    first = pooler.level_poolers[0]
    return RoiAlignSpec.from_dict(
        {
            "dialect": _DIALECT,
            "features": [names.index(feature) for feature in features],
            "strides": [round(1 / level.spatial_scale) for level in pooler.level_poolers],
            "output_size": square_side(name, pooler.output_size),
            "sampling_ratio": max(first.sampling_ratio, 0),
            "aligned": first.aligned,
            "canonical_size": pooler.canonical_box_size,
            "canonical_level": pooler.canonical_level,
        }
    )


def _detections(predictor: FastRCNNOutputLayers) -> DetectionSpec:
    if predictor.test_topk_per_image < 0:
        refuse("an unlimited number of detections", "Outputs have a fixed size: set TEST.DETECTIONS_PER_IMAGE.")
    return DetectionSpec.from_dict(
        {
            "dialect": _DIALECT,
            "num_classes": predictor.num_classes,
            "box_weights": predictor.box2box_transform.weights,
            "class_agnostic_boxes": predictor.num_classes > 1 and predictor.bbox_pred.out_features == 4,
            "score_thresh": predictor.test_score_thresh,
            "nms_thresh": predictor.test_nms_thresh,
            "max_detections": predictor.test_topk_per_image,
        }
    )

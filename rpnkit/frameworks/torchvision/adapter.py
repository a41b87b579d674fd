"""A live torchvision Faster or Mask R-CNN, read into specs and plain networks."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign

from rpnkit.errors import InputError
from rpnkit.frameworks import live
from rpnkit.frameworks.live import PROPOSALS_ROUTE, refuse, require_stock
from rpnkit.reference import Detector
from rpnkit.spec import DetectionSpec, ModelSpec, PreprocessSpec, ProposalSpec, RoiAlignSpec, standard_steps

_DIALECT = "torchvision"
_PROBE_SIDE = 256


@dataclass(frozen=True)
class Layout:
    """What only running the networks tells: the model holds no strides, and its heads may be any modules."""

    strides: dict[str, int]  # by the name of the feature map, in the backbone's order
    num_classes: int | None  # without the background; None when the second stage is left out


class Features(nn.Module):
    """A torchvision backbone, giving a list."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(by_name(self.network(images)).values())


def by_name(features: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    return {"0": features} if isinstance(features, Tensor) else features


def adapt(model: GeneralizedRCNN, proposals_only: bool) -> Detector:
    view = live.view_of(model).eval()
    return wire(view, examine(view, proposals_only)).eval()


def examine(model: GeneralizedRCNN, proposals_only: bool) -> Layout:
    """Refuse what our stages would not reproduce, then run the networks of `model`, in eval mode, on a blank image."""
    _check_first_stage(model)
    if not proposals_only:
        _check_second_stage(model.roi_heads)
    width, height = model.transform.fixed_size or (_PROBE_SIDE, _PROBE_SIDE)
    height, width = (side + -side % model.transform.size_divisible for side in (height, width))
    blank = next(model.backbone.parameters()).new_zeros(1, 3, height, width)
    with torch.no_grad():
        features = by_name(model.backbone(blank))
        # To the nearest power of two, as the pooler does. The anchors' steps come from each input's own grid.
        strides = {name: 2 ** round(math.log2(height / feature.shape[2])) for name, feature in features.items()}
        _check_anchors(model.rpn, list(features.values()))
        if proposals_only:
            return Layout(strides, None)
        heads, pooled, maps = model.roi_heads, {}, {name: feature.float() for name, feature in features.items()}
        for name in _pooler_names(heads):
            _pooling(f"roi_heads.{name}", getattr(heads, name), strides)
            # A pooler keeps the scales that its first call infers, and a photo that is mostly padding would mislead it.
            pooled[name] = getattr(heads, name)(maps, [blank.new_zeros(2, 4).float()], [(height, width)]).to(blank)
        logits, deltas = heads.box_predictor(heads.box_head(pooled["box_roi_pool"]))
    if deltas[0].numel() != 4 * logits.shape[1]:
        refuse(f"a box predictor with {logits.shape[1]} scores and {deltas[0].numel()} deltas", PROPOSALS_ROUTE)
    return Layout(strides, logits.shape[1] - 1)


def wire(model: GeneralizedRCNN, layout: Layout) -> Detector:
    """A Detector around the very modules of `model`, with its present settings."""
    networks = {"backbone": Features(model.backbone), "rpn_head": model.rpn.head}
    heads, second_stage = model.roi_heads, dict[str, Any]()
    if layout.num_classes is not None:
        second_stage["box_pooling"] = _pooling("roi_heads.box_roi_pool", heads.box_roi_pool, layout.strides)
        second_stage["detections"] = _detections(heads, layout.num_classes)
        networks["box_head"] = nn.Sequential(heads.box_head, heads.box_predictor)
        if heads.has_mask():
            second_stage["mask_pooling"] = _pooling("roi_heads.mask_roi_pool", heads.mask_roi_pool, layout.strides)
            networks["mask_head"] = nn.Sequential(heads.mask_head, heads.mask_predictor)
    steps = standard_steps(_proposals(model.rpn, layout), **second_stage)
    return Detector(ModelSpec(steps=steps, preprocess=_preprocess(model.transform)), networks)


def _check_first_stage(model: GeneralizedRCNN) -> None:
    require_stock("the model", model, GeneralizedRCNN, ["forward", "eager_outputs"])
    steps = ["forward", "normalize", "resize", "batch_images", "postprocess"]
    require_stock("transform", model.transform, GeneralizedRCNNTransform, steps)
    live.require_rgb(model.transform.image_mean)
    steps = ["forward", "filter_proposals", "_get_top_n_idx", "pre_nms_top_n", "post_nms_top_n"]
    require_stock("rpn", model.rpn, RegionProposalNetwork, steps)
    _check_coder("rpn.box_coder", model.rpn.box_coder)
    anchors = model.rpn.anchor_generator
    require_stock("rpn.anchor_generator", anchors, AnchorGenerator, ["forward", "grid_anchors", "set_cell_anchors"])
    stated = AnchorGenerator(anchors.sizes, anchors.aspect_ratios).cell_anchors
    # A run under autocast leaves the generator's own copy rounded to bfloat16.
    if len(stated) != len(anchors.cell_anchors) or not all(
        used.shape == meant.shape and torch.allclose(used.float().cpu(), meant, rtol=2**-7)
        for used, meant in zip(anchors.cell_anchors, stated, strict=True)
    ):
        refuse(
            "rpn.anchor_generator, whose cell_anchors are not those of its sizes and aspect_ratios",
            "Setting these on a generator has no effect: build a new AnchorGenerator.",
        )


def _check_second_stage(heads: RoIHeads) -> None:
    require_stock("roi_heads", heads, RoIHeads, ["forward", "postprocess_detections"], PROPOSALS_ROUTE)
    if heads.has_keypoint():
        refuse("the keypoint head", f"Set roi_heads.keypoint_head to None to do without it. {PROPOSALS_ROUTE}")
    _check_coder("roi_heads.box_coder", heads.box_coder)
    for name in _pooler_names(heads):
        require_stock(f"roi_heads.{name}", getattr(heads, name), MultiScaleRoIAlign, ["forward"], PROPOSALS_ROUTE)


def _pooler_names(heads: RoIHeads) -> list[str]:
    return ["box_roi_pool", *(["mask_roi_pool"] if heads.has_mask() else [])]


def _check_anchors(rpn: RegionProposalNetwork, features: list[Tensor]) -> None:
    scored = [level.shape[1] for level in rpn.head(features)[0]]
    if (placed := rpn.anchor_generator.num_anchors_per_location()) != scored:
        raise InputError(
            f"On each level, the RPN head scores {scored} anchors a cell, but the anchor generator gives {placed}. "
            "Give the anchor_sizes and aspect_ratios of the training."
        )


def _check_coder(name: str, coder: BoxCoder) -> None:
    require_stock(name, coder, BoxCoder, ["decode", "decode_single"])
    live.require_scale_limit(f"{name}.bbox_xform_clip", coder.bbox_xform_clip)


def _preprocess(transform: GeneralizedRCNNTransform) -> PreprocessSpec:
    return PreprocessSpec.from_dict(
        {
            "resize": "float-bilinear",
            "min_size": transform.min_size[-1],
            "max_size": transform.max_size,
            "fixed_size": transform.fixed_size and transform.fixed_size[::-1],  # torchvision's is (width, height)
            "pixel_scale": 1 / 255,
            "mean": [float(value) for value in transform.image_mean],
            "std": [float(value) for value in transform.image_std],
            "size_divisible": transform.size_divisible,
        }
    )


def _proposals(rpn: RegionProposalNetwork, layout: Layout) -> ProposalSpec:
    ratios = [tuple(level) for level in rpn.anchor_generator.aspect_ratios]
    return ProposalSpec.from_dict(
        {
            "dialect": _DIALECT,
            "strides": list(layout.strides.values()),
            "anchor_sizes": rpn.anchor_generator.sizes,
            "aspect_ratios": ratios[0] if len(set(ratios)) == 1 else ratios,
            "pre_nms_top_n": rpn.pre_nms_top_n(),
            "post_nms_top_n": rpn.post_nms_top_n(),
            "fpn_post_nms_top_n": rpn.post_nms_top_n(),
            "nms_thresh": rpn.nms_thresh,
            "min_size": rpn.min_size,
            "box_weights": rpn.box_coder.weights,
            "score_thresh": max(rpn.score_thresh, 0),
        }
    )


def _pooling(name: str, pooler: MultiScaleRoIAlign, strides: dict[str, int]) -> RoiAlignSpec:
    used = {index: stride for index, (key, stride) in enumerate(strides.items()) if key in pooler.featmap_names}
    if not used:
        refuse(f"{name}, which asks for the maps {pooler.featmap_names}", f"The backbone gives {list(strides)}.")
    # The pooler keeps the scales of its first call, and the model's outputs follow those.
    steps = [round(1 / scale) for scale in pooler.scales] if pooler.scales else list(used.values())
    # It counts its levels from the first and last stride alone: MobileNet's two maps of stride 32 are one level.
    levels = steps[-1].bit_length() - steps[0].bit_length() + 1
    if not 1 <= levels <= len(steps):
        refuse(f"{name} over the strides {steps}", f"They must form a pyramid with no gap. {PROPOSALS_ROUTE}")
    return RoiAlignSpec.from_dict(
        {
            "dialect": _DIALECT,
            "features": list(used)[:levels],
            "strides": steps[:levels],
            "output_size": live.square_side(name, pooler.output_size),
            "sampling_ratio": max(pooler.sampling_ratio, 0),
            "aligned": False,
            "canonical_size": pooler.canonical_scale,
            "canonical_level": pooler.canonical_level,
        }
    )


def _detections(heads: RoIHeads, num_classes: int) -> DetectionSpec:
    return DetectionSpec.from_dict(
        {
            "dialect": _DIALECT,
            "num_classes": num_classes,
            "box_weights": heads.box_coder.weights,
            "score_thresh": heads.score_thresh,
            "nms_thresh": heads.nms_thresh,
            "max_detections": heads.detections_per_img,
        }
    )

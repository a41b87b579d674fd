"""A live torchvision Faster, Mask or Keypoint R-CNN, read into specs and plain networks."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import MultiScaleRoIAlign

from rpnkit.errors import InputError
from rpnkit.frameworks.live.customised import Override
from rpnkit.frameworks.live.refusals import PROPOSALS_ROUTE, describe_error, refuse, require_scale_limit, square_side
from rpnkit.frameworks.torchvision.replaced import branches, overrides_in, pooler_names
from rpnkit.frameworks.torchvision.transform import read_preprocess, steps_switched_off
from rpnkit.reference import Detector
from rpnkit.runtime.preprocessing import padded_size
from rpnkit.spec import DetectionSpec, ModelSpec, PreprocessSpec, ProposalSpec, RoiAlignSpec, standard_steps

_DIALECT = "torchvision"
_PROBE_SIDE = 256


@dataclass(frozen=True)
class Layout:
    """What only running the networks tells: the model holds no strides, and its heads may be any modules."""

    strides: dict[str, int]  # by the name of the feature map, in the backbone's order
    preprocess: PreprocessSpec
    switched_off: frozenset[str]  # the transform's steps that do nothing
    overrides: list[Override]
    num_classes: int | None = None  # without the background; None when the second stage is left out
    pooler_caches: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # each one's `scales` and `map_levels`


class Features(nn.Module):
    """A torchvision backbone, giving a list."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(by_name(self.network(images)).values())


def by_name(features: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    return {"0": features} if isinstance(features, Tensor) else features


def examine(model: GeneralizedRCNN, proposals_only: bool) -> Layout:
    """Refuse what our stages would not reproduce, then run the networks of a view, in eval mode, on a blank image."""
    has_masks = not proposals_only and isinstance(model.roi_heads, RoIHeads) and model.roi_heads.has_mask()
    switched_off = steps_switched_off(model.transform, has_masks)
    overrides = overrides_in(model, proposals_only, switched_off)
    recipe = read_preprocess(model.transform, switched_off)
    _check_first_stage(model.rpn)
    height, width = padded_size(recipe, recipe.fixed_size or (_PROBE_SIDE, _PROBE_SIDE))
    with torch.no_grad():
        blank, features = _run_backbone(model, _channel_counts(model.backbone, recipe), (height, width))
        if recipe.channels == 1:
            recipe = recipe.replace(channels=blank.shape[1])
        # To the nearest power of two, as the pooler does. The anchors' steps come from each input's own grid.
        strides = {name: 2 ** round(math.log2(height / feature.shape[2])) for name, feature in features.items()}
        _check_anchors(model.rpn, list(features.values()))
        layout = Layout(strides, recipe, switched_off, overrides)
        return layout if proposals_only else _with_second_stage(layout, model.roi_heads, features, blank)


def _channel_counts(backbone: nn.Module, recipe: PreprocessSpec) -> list[int]:
    """Those to try. A mean of one value stands for any number, and a grey file can also be read as RGB."""
    first_layer = [layer.in_channels for layer in backbone.modules() if isinstance(layer, nn.Conv2d)][:1]
    return [recipe.channels] if recipe.channels > 1 else list(dict.fromkeys([3, *first_layer, 1]))


def _run_backbone(
    model: GeneralizedRCNN, channel_counts: list[int], size: tuple[int, int]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The first blank image that it takes, and its feature maps."""
    faults = []
    for channels in channel_counts:
        blank = next(model.parameters()).new_zeros(1, channels, *size)
        try:
            return blank, by_name(model.backbone(blank))
        except Exception as error:  # it is the user's code
            faults.append(f"a {size[0]}x{size[1]} image of {channels} channels ({describe_error(error)})")
    refuse(
        f"a backbone that fails on {faults[0]}",
        "Give image_mean and image_std a value for each of its channels. If it takes one size only, give the model "
        "that fixed_size.",
    )


def _with_second_stage(layout: Layout, heads: RoIHeads, features: dict[str, Tensor], blank: Tensor) -> Layout:
    require_scale_limit("roi_heads.box_coder.bbox_xform_clip", heads.box_coder.bbox_xform_clip)
    maps, boxes = {name: feature.float() for name, feature in features.items()}, blank.new_zeros(2, 4).float()
    pooled, caches = {}, {}
    for name in pooler_names(heads):
        pooler = getattr(heads, name)
        _pooling(f"roi_heads.{name}", pooler, layout.strides)
        # A pooler keeps the scales that its first call infers, and a photo that is mostly padding would mislead it.
        pooled[name] = MultiScaleRoIAlign.forward(pooler, maps, [boxes], [blank.shape[2:]]).to(blank)
        caches[name] = (pooler.scales, pooler.map_levels)
    logits, deltas = heads.box_predictor(heads.box_head(pooled["box_roi_pool"]))
    if deltas[0].numel() != 4 * logits.shape[1]:
        refuse(f"a box predictor with {logits.shape[1]} scores and {deltas[0].numel()} deltas", PROPOSALS_ROUTE)
    return replace(layout, num_classes=logits.shape[1] - 1, pooler_caches=caches)


def wire(model: GeneralizedRCNN, layout: Layout) -> Detector:
    """A Detector around the very modules of `model`, with its present settings."""
    networks = {"backbone": Features(model.backbone), "rpn_head": model.rpn.head}
    heads, second_stage = model.roi_heads, dict[str, Any]()
    if layout.num_classes is not None:
        second_stage["detections"] = _detections(heads, layout.num_classes)
        for branch in branches(heads):
            pooler, head, predictor = (getattr(heads, f"{branch}_{part}") for part in ("roi_pool", "head", "predictor"))
            second_stage[f"{branch}_pooling"] = _pooling(f"roi_heads.{branch}_roi_pool", pooler, layout.strides)
            networks[f"{branch}_head"] = nn.Sequential(head, predictor)
    steps = standard_steps(_proposals(model.rpn, layout), **second_stage)
    return Detector(ModelSpec(steps=steps, preprocess=layout.preprocess), networks)


def _check_first_stage(rpn: RegionProposalNetwork) -> None:
    require_scale_limit("rpn.box_coder.bbox_xform_clip", rpn.box_coder.bbox_xform_clip)
    anchors = rpn.anchor_generator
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


def _check_anchors(rpn: RegionProposalNetwork, features: list[Tensor]) -> None:
    scored = [level.shape[1] for level in rpn.head(features)[0]]
    if (placed := rpn.anchor_generator.num_anchors_per_location()) != scored:
        raise InputError(
            f"On each level, the RPN head scores {scored} anchors a cell, but the anchor generator gives {placed}. "
            "Give the anchor_sizes and aspect_ratios of the training."
        )


def _proposals(rpn: RegionProposalNetwork, layout: Layout) -> ProposalSpec:
    ratios = [tuple(level) for level in rpn.anchor_generator.aspect_ratios]
    return ProposalSpec.from_dict(
        {
            "dialect": _DIALECT,
            "strides": list(layout.strides.values()),
            "anchor_sizes": rpn.anchor_generator.sizes,
            "aspect_ratios": ratios[0] if len(set(ratios)) == 1 else ratios,
            "pre_nms_top_n": rpn._pre_nms_top_n["testing"],
            "post_nms_top_n": rpn._post_nms_top_n["testing"],
            "fpn_post_nms_top_n": rpn._post_nms_top_n["testing"],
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
            "output_size": square_side(name, pooler.output_size),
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

"""The code of detectron2 that our stages stand in for."""

from typing import Any

from detectron2.layers import ROIAlign
from detectron2.modeling import GeneralizedRCNN, PanopticFPN, ProposalNetwork, StandardROIHeads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import (
    BaseKeypointRCNNHead,
    BaseMaskRCNNHead,
    CascadeROIHeads,
    FastRCNNOutputLayers,
    Res5ROIHeads,
)

from rpnkit.frameworks.detectron2.heads import branches_of, poolers_of, predictors_of
from rpnkit.frameworks.live.customised import Override, Part, find_overrides, require_unpatched
from rpnkit.frameworks.live.refusals import PROPOSALS_ROUTE

_FIRST_STAGE_FUNCTIONS = {
    "detectron2.modeling.meta_arch.rcnn": ["detector_postprocess", "ImageList.from_tensors"],
    "detectron2.modeling.proposal_generator.rpn": ["find_top_rpn_proposals"],
    "detectron2.modeling.proposal_generator.proposal_utils": ["batched_nms", "Boxes.clip", "Boxes.nonempty"],
    "detectron2.layers.nms": ["box_ops.batched_nms", "box_ops.nms"],
}
_SECOND_STAGE_FUNCTIONS = {
    "detectron2.modeling.poolers": ["assign_boxes_to_levels", "convert_boxes_to_pooler_format"],
    "detectron2.layers.roi_align": ["roi_align"],
    "detectron2.modeling.roi_heads.fast_rcnn": [
        "fast_rcnn_inference",
        "fast_rcnn_inference_single_image",
        "batched_nms",
    ],
    "detectron2.modeling.roi_heads.mask_head": ["mask_rcnn_inference"],
    "detectron2.modeling.roi_heads.cascade_rcnn": ["fast_rcnn_inference"],
    "detectron2.modeling.roi_heads.keypoint_head": ["keypoint_rcnn_inference"],
    "detectron2.layers": ["paste_masks_in_image"],
}
_RCNN = ("forward", "inference", "preprocess_image", "_postprocess")
_STANDARD_HEADS = ("forward", "forward_with_given_boxes", "_forward_box", "_forward_mask", "_forward_keypoint")
# The replaced methods of each stock class. A subclass stands before its base.
_MODELS = {ProposalNetwork: ("forward",), PanopticFPN: _RCNN, GeneralizedRCNN: _RCNN}
_HEADS = {
    Res5ROIHeads: ("forward", "forward_with_given_boxes", "_shared_roi_transform"),
    CascadeROIHeads: (*_STANDARD_HEADS, "_run_stage", "_create_proposals_from_boxes"),
    StandardROIHeads: _STANDARD_HEADS,
}
_BRANCHES = {"mask": BaseMaskRCNNHead, "keypoint": BaseKeypointRCNNHead}
_FIRST_STAGE = (
    Part("proposal_generator", RPN, ("forward", "predict_proposals", "_decode_proposals")),
    Part("proposal_generator.anchor_generator", DefaultAnchorGenerator, ("forward", "_grid_anchors")),
    Part("proposal_generator.box2box_transform", Box2BoxTransform, ("apply_deltas",)),
)


def overrides_in(model: Any, proposals_only: bool) -> list[Override]:
    """The replaced methods that `model` overrides. A hook on one of them, or a patch, is refused."""
    require_unpatched(_FIRST_STAGE_FUNCTIONS)
    whole = next((stock for stock in _MODELS if isinstance(model, stock)), GeneralizedRCNN)
    overrides = find_overrides(model, [Part("", whole, _MODELS[whole]), *_FIRST_STAGE])
    if proposals_only:
        return overrides
    require_unpatched(_SECOND_STAGE_FUNCTIONS)

    def check(path: str, stock: type, *methods: str) -> None:
        overrides.extend(find_overrides(model, [Part(f"roi_heads{path}", stock, methods, PROPOSALS_ROUTE)]))

    heads = model.roi_heads
    kind = next((stock for stock in _HEADS if isinstance(heads, stock)), StandardROIHeads)
    check("", kind, *_HEADS[kind])
    for path in predictors_of(heads):
        check(f".{path}", FastRCNNOutputLayers, "inference", "predict_boxes", "predict_probs")
        check(f".{path}.box2box_transform", Box2BoxTransform, "apply_deltas")
    for name in branches_of(heads):
        check(f".{name}_head", _BRANCHES[name], "forward")
    for name in dict(poolers_of(heads).values()):
        check(f".{name}", ROIPooler, "forward")
        for level in range(len(getattr(heads, name).level_poolers)):
            check(f".{name}.level_poolers.{level}", ROIAlign, "forward")
    return overrides

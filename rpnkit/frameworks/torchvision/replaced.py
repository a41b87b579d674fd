"""The code of torchvision that our stages stand in for."""

from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign

from rpnkit.frameworks.live.customised import Override, Part, find_overrides, require_unpatched
from rpnkit.frameworks.live.refusals import PROPOSALS_ROUTE
from rpnkit.frameworks.torchvision.transform import STEPS

_DETECTION = "torchvision.models.detection"
_FIRST_STAGE_FUNCTIONS = {
    f"{_DETECTION}.transform": ["_resize_image_and_masks", "resize_boxes"],
    f"{_DETECTION}.rpn": ["concat_box_prediction_layers", "permute_and_flatten", "det_utils._topk_min"],
    "torchvision.ops.boxes": [
        *("batched_nms", "_batched_nms_coordinate_trick", "_batched_nms_vanilla", "nms"),
        *("clip_boxes_to_image", "remove_small_boxes"),
    ],
}
_SECOND_STAGE_FUNCTIONS = {
    f"{_DETECTION}.transform": ["paste_masks_in_image", "resize_keypoints"],
    f"{_DETECTION}.roi_heads": [
        *("maskrcnn_inference", "paste_mask_in_image", "expand_boxes", "expand_masks"),
        *("keypointrcnn_inference", "heatmaps_to_keypoints"),
        *("box_ops.batched_nms", "box_ops.clip_boxes_to_image", "box_ops.remove_small_boxes", "F.softmax"),
    ],
    "torchvision.ops.poolers": [
        *("_multiscale_roi_align", "roi_align", "_filter_input", "_convert_to_roi_format"),
        *("_setup_scales", "_infer_scale", "initLevelMapper", "LevelMapper.__call__", "box_area"),
    ],
}
_DECODING = ("decode", "decode_single")
_FIRST_STAGE = (
    Part("", GeneralizedRCNN, ("forward", "eager_outputs")),
    Part(
        "rpn",
        RegionProposalNetwork,
        ("forward", "filter_proposals", "_get_top_n_idx", "pre_nms_top_n", "post_nms_top_n"),
    ),
    Part("rpn.box_coder", BoxCoder, _DECODING),
    Part("rpn.anchor_generator", AnchorGenerator, ("forward", "grid_anchors", "set_cell_anchors")),
)
_SECOND_STAGE = (
    Part("roi_heads", RoIHeads, ("forward", "postprocess_detections"), PROPOSALS_ROUTE),
    Part("roi_heads.box_coder", BoxCoder, _DECODING, PROPOSALS_ROUTE),
)


def overrides_in(model: GeneralizedRCNN, proposals_only: bool, switched_off: frozenset[str]) -> list[Override]:
    """The replaced methods that `model` overrides. A hook on one of them, or a patch, is refused."""
    require_unpatched(_FIRST_STAGE_FUNCTIONS)
    overrides = find_overrides(model, _FIRST_STAGE)
    if steps := tuple(step for step in STEPS if step not in switched_off):
        overrides += find_overrides(model, [Part("transform", GeneralizedRCNNTransform, steps)])
    if proposals_only:
        return overrides
    require_unpatched(_SECOND_STAGE_FUNCTIONS)
    overrides += find_overrides(model, _SECOND_STAGE)
    paths = [f"roi_heads.{name}" for name in pooler_names(model.roi_heads)]
    return overrides + find_overrides(
        model, [Part(p, MultiScaleRoIAlign, ("forward",), PROPOSALS_ROUTE) for p in paths]
    )


def branches(heads: RoIHeads) -> list[str]:
    """Each has a `_roi_pool`, a `_head` and a `_predictor`."""
    present = {"box": True, "mask": heads.has_mask(), "keypoint": heads.has_keypoint()}
    return [branch for branch, is_present in present.items() if is_present]


def pooler_names(heads: RoIHeads) -> list[str]:
    return [f"{branch}_roi_pool" for branch in branches(heads)]

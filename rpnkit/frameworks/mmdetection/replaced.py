"""The code of mmdetection that our stages stand in for."""

from typing import Any

from mmcv.ops import RoIAlign
from mmdet.models.data_preprocessors import DetDataPreprocessor
from mmdet.models.dense_heads import RPNHead
from mmdet.models.detectors import RPN, TwoStageDetector
from mmdet.models.roi_heads import BBoxHead, CascadeRoIHead, FCNMaskHead, SingleRoIExtractor, StandardRoIHead
from mmdet.models.task_modules import AnchorGenerator, DeltaXYWHBBoxCoder
from mmengine.model import BaseModel

from rpnkit.frameworks.live.customised import Override, Part, find_overrides, require_unpatched
from rpnkit.frameworks.live.refusals import PROPOSALS_ROUTE
from rpnkit.frameworks.mmdetection.parts import extractors, rpn_name, stages

_FIRST_STAGE_FUNCTIONS = {"mmdet.models.task_modules.coders.delta_xywh_bbox_coder": ["delta2bbox"]}
_SECOND_STAGE_FUNCTIONS = {
    "mmdet.models.roi_heads.bbox_heads.bbox_head": ["multiclass_nms", "scale_boxes"],
    "mmdet.models.roi_heads.cascade_roi_head": ["merge_aug_masks"],
    "mmdet.models.roi_heads.mask_heads.fcn_mask_head": ["_do_paste_mask"],
}
_PREDICTION = ("predict_by_feat", "_predict_by_feat_single")
_ANCHORS = ("grid_priors", "single_level_grid_priors", "gen_base_anchors", "gen_single_level_base_anchors")
_ROI_HEAD = ("predict", "predict_bbox", "predict_mask", "_bbox_forward", "_mask_forward")


def overrides_in(model: Any, proposals_only: bool) -> list[Override]:
    """The replaced methods that `model` overrides. A hook on one of them, or a patch, is refused."""
    overrides: list[Override] = []

    def check(path: str, stock: type, *methods: str, remedy: str = "") -> None:
        overrides.extend(find_overrides(model, [Part(path, stock, methods, remedy)]))

    require_unpatched(_FIRST_STAGE_FUNCTIONS)
    require_unpatched({"mmdet.models.dense_heads.rpn_head": ["batched_nms"]}, written_by="mmcv")
    whole, rpn = RPN if isinstance(model, RPN) else TwoStageDetector, rpn_name(model)
    check("", BaseModel, "test_step", "_run_forward")
    check("", whole, "forward", "predict", "extract_feat", "add_pred_to_datasample")
    check("data_preprocessor", DetDataPreprocessor, "forward")
    check(rpn, RPNHead, "predict", *_PREDICTION, "_bbox_post_process")
    check(f"{rpn}.prior_generator", AnchorGenerator, *_ANCHORS)
    check(f"{rpn}.bbox_coder", DeltaXYWHBBoxCoder, "decode")
    if proposals_only:
        return overrides

    require_unpatched(_SECOND_STAGE_FUNCTIONS)
    require_unpatched({"mmdet.models.layers.bbox_nms": ["batched_nms"]}, written_by="mmcv")
    if isinstance(getattr(model, "roi_head", None), CascadeRoIHead):
        check("roi_head", CascadeRoIHead, *_ROI_HEAD, "_refine_roi", remedy=PROPOSALS_ROUTE)
    else:
        check("roi_head", StandardRoIHead, *_ROI_HEAD, remedy=PROPOSALS_ROUTE)
    for path in stages(model, "bbox_head"):
        check(path, BBoxHead, *_PREDICTION, "regress_by_class", remedy=PROPOSALS_ROUTE)
        check(f"{path}.bbox_coder", DeltaXYWHBBoxCoder, "decode", remedy=PROPOSALS_ROUTE)
    for path in stages(model, "mask_head"):
        check(path, FCNMaskHead, *_PREDICTION, remedy=PROPOSALS_ROUTE)
    for path, extractor in extractors(model).items():
        check(path, SingleRoIExtractor, "forward", "map_roi_levels", remedy=PROPOSALS_ROUTE)
        for level in range(len(extractor.roi_layers)):
            check(f"{path}.roi_layers.{level}", RoIAlign, "forward", remedy=PROPOSALS_ROUTE)
    return overrides

"""The steps of a live mmdetection model. Its modules' own attributes are read, since those are what it runs on."""

from collections.abc import Mapping
from typing import Any

from mmdet.models.detectors import RPN

from rpnkit.errors import InputError
from rpnkit.frameworks.live.refusals import PROPOSALS_ROUTE, refuse, shortest_decimals, square_side
from rpnkit.frameworks.mmdetection.parts import rpn_name, stages
from rpnkit.spec import DetectionSpec, ProposalSpec, RefineSpec, RoiAlignSpec, ScoreSpec, Step, standard_steps
from rpnkit.spec.configs.mmdetection import iou_threshold_key, require_plain_nms, translate
from rpnkit.spec.configs.settings import REQUIRED, Settings

_DIALECT = "mmdetection"
_RPN_TEST_KEYS = ("nms_pre", "min_bbox_size", "nms", "max_per_img")  # all that RPNHead reads
_RCNN_TEST = "model.test_cfg.rcnn"


def read_steps(model: Any, proposals_only: bool) -> tuple[Step, ...]:
    proposals = _proposals(getattr(model, rpn_name(model)))
    if isinstance(model, RPN) and proposals.min_size > 0:
        refuse(
            "an RPN detector's min_bbox_size, which it tests in the photo's own pixels",
            "Do without it: --set model.test_cfg.rpn.min_bbox_size=0.",
        )
    if proposals_only:
        return standard_steps(proposals)

    *earlier, last = (_box_head(path, head) for path, head in stages(model, "bbox_head").items())
    settings = Settings({_RCNN_TEST: model.roi_head.test_cfg or {}}, {})
    mask_heads = len(stages(model, "mask_head"))
    if mask_heads:
        settings.insist(f"{_RCNN_TEST}.mask_thr_binary", 0.5, otherwise="masks are always cut at one half")
    return standard_steps(
        proposals,
        _common_pooling(stages(model, "bbox_roi_extractor"), proposals.levels),
        _detections(last, settings),
        _common_pooling(stages(model, "mask_roi_extractor"), proposals.levels) if mask_heads else None,
        refinements=[RefineSpec.from_dict(head) for head in earlier],
        scoring=ScoreSpec(average="logits") if earlier else None,
        mask_heads=mask_heads,
    )


def _proposals(head: Any) -> ProposalSpec:
    """The head is written out as a config, so that a live model and a config file are read by the same rules."""
    generator, coder = head.prior_generator, head.bbox_coder
    if any(across != down for across, down in generator.strides):
        raise InputError(f"The anchors' strides are {generator.strides}, but must be the same on both axes.")
    anchors = {
        "type": "AnchorGenerator",
        "strides": [stride for stride, _ in generator.strides],
        "scales": shortest_decimals(generator.scales),
        "ratios": shortest_decimals(generator.ratios),
        **{key: getattr(generator, key) for key in ("base_sizes", "scale_major", "centers", "center_offset")},
    }
    coding = {
        "target_means": coder.means,
        "target_stds": coder.stds,
        "clip_border": coder.clip_border,
        "add_ctr_clamp": coder.add_ctr_clamp,
    }
    rpn_head = {"anchor_generator": anchors, "bbox_coder": coding, "loss_cls": {"use_sigmoid": head.use_sigmoid_cls}}
    test = {key: value for key, value in (head.test_cfg or {}).items() if key in _RPN_TEST_KEYS}
    settings = Settings({"model": {"rpn_head": rpn_head, "test_cfg": {"rpn": test}}}, {})
    return ProposalSpec.from_dict(translate(settings, _DIALECT))


def _box_head(path: str, head: Any) -> dict[str, Any]:
    """The fields that a `RefineSpec` and a `DetectionSpec` share."""
    coder = head.bbox_coder
    faults = {
        f"the class scores of {type(head.loss_cls).__name__}": head.custom_cls_channels or head.custom_activation,
        "a box head that gives no scores or no deltas": not (head.with_cls and head.with_reg),
        f"target_means = {list(coder.means)}, which are not zero": any(coder.means),
        "boxes that are not clipped (clip_border)": not coder.clip_border,
        "clamped centres (add_ctr_clamp)": coder.add_ctr_clamp,
    }
    for fault, found in faults.items():
        if found:
            refuse(f"{fault}, in {path}", PROPOSALS_ROUTE)
    return {
        "dialect": _DIALECT,
        "num_classes": head.num_classes,
        "box_weights": [1 / std for std in coder.stds],
        "class_agnostic_boxes": bool(head.reg_class_agnostic),
    }


def _detections(head: Mapping[str, Any], settings: Settings) -> DetectionSpec:
    require_plain_nms(settings, f"{_RCNN_TEST}.nms")
    most = settings.get(f"{_RCNN_TEST}.max_per_img")
    if isinstance(most, int) and most <= 0:
        refuse("an unlimited number of detections", f"Outputs have a fixed size: set {_RCNN_TEST}.max_per_img.")
    thresholds = settings.copy(
        score_thresh=(f"{_RCNN_TEST}.score_thr", REQUIRED),
        nms_thresh=(iou_threshold_key(settings, f"{_RCNN_TEST}.nms"), REQUIRED),
    )
    settings.check_unread({f"{_RCNN_TEST}.nms.": "split_thr"}, closed=[f"{_RCNN_TEST}.nms."])
    return DetectionSpec.from_dict({**head, **thresholds, "max_detections": most})


def _common_pooling(extractors: Mapping[str, Any], levels: int) -> RoiAlignSpec:
    first, *others = (_pooling(path, extractor, levels) for path, extractor in extractors.items())
    if any(other != first for other in others):
        refuse(f"a cascade whose stages pool differently ({', '.join(extractors)})", PROPOSALS_ROUTE)
    return first


def _pooling(path: str, extractor: Any, levels: int) -> RoiAlignSpec:
    layers = extractor.roi_layers[:levels]
    if layers[0].pool_mode != "avg":
        refuse(f"pool_mode = {layers[0].pool_mode!r}, in {path}", f"It must be 'avg'. {PROPOSALS_ROUTE}")
    if len({(layer.output_size, layer.sampling_ratio, layer.aligned, layer.pool_mode) for layer in layers}) > 1:
        refuse(f"{path}, whose levels pool differently", PROPOSALS_ROUTE)
    return RoiAlignSpec.from_dict(
        {
            "dialect": _DIALECT,
            "features": list(range(len(layers))),
            "strides": [round(1 / layer.spatial_scale) for layer in layers],
            "output_size": square_side(path, layers[0].output_size),
            "sampling_ratio": max(layers[0].sampling_ratio, 0),
            "aligned": layers[0].aligned,
            "canonical_size": extractor.finest_scale,
            "canonical_level": 0,
        }
    )

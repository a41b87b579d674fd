"""Plain PyTorch on any device: the truth that every other backend is held to, and the classic layers built on it."""

from rpnkit.reference.classic.box_coder import BoxCoder
from rpnkit.reference.classic.boxlist import (
    FLIP_LEFT_RIGHT,
    FLIP_TOP_BOTTOM,
    BoxList,
    boxlist_iou,
    boxlist_nms,
    cat_boxlist,
    remove_small_boxes,
)
from rpnkit.reference.classic.layers import proposal_layer, proposal_target_layer
from rpnkit.reference.classic.postprocessor import RPNPostProcessor, make_rpn_postprocessor
from rpnkit.reference.detections import select_detections
from rpnkit.reference.detector import Detector
from rpnkit.reference.pooling import multi_level_roi_align
from rpnkit.reference.proposals import propose
from rpnkit.spec.configs.layers import LayerSettings

__all__ = [
    "FLIP_LEFT_RIGHT",
    "FLIP_TOP_BOTTOM",
    "BoxCoder",
    "BoxList",
    "Detector",
    "LayerSettings",
    "RPNPostProcessor",
    "boxlist_iou",
    "boxlist_nms",
    "cat_boxlist",
    "make_rpn_postprocessor",
    "multi_level_roi_align",
    "proposal_layer",
    "proposal_target_layer",
    "propose",
    "remove_small_boxes",
    "select_detections",
]

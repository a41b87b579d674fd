"""The small trained detector, as a detectron2 config and checkpoint."""

import pickle
import re

import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from torch.nn.functional import pad

from support.cases import small_detector
from support.comparing import found

BASE = """
VERSION: 2
MODEL:
  BACKBONE: {NAME: build_resnet_fpn_backbone}
  RESNETS: {DEPTH: 18, RES2_OUT_CHANNELS: 64, OUT_FEATURES: [res2, res3, res4, res5]}
  FPN: {IN_FEATURES: [res2, res3, res4, res5], OUT_CHANNELS: 64}
  ANCHOR_GENERATOR: {SIZES: [[32], [64], [128], [256], [512]]}
  RPN: {IN_FEATURES: [p2, p3, p4, p5, p6], PRE_NMS_TOPK_TEST: 1000}
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: [p2, p3, p4, p5], NUM_CLASSES: 4}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, FC_DIM: 256, POOLER_RESOLUTION: 7}
  ROI_MASK_HEAD: {NUM_CONV: 2, CONV_DIM: 64}
"""
CONFIG = """
_BASE_: base.yaml
MODEL:
  MASK_ON: true
  PIXEL_STD: [57.375, 57.12, 58.395]
INPUT: {MIN_SIZE_TEST: 352, MAX_SIZE_TEST: 600}
SOLVER:
  STEPS: (210000, 250000)
"""
_RENAMES = [
    (r"backbone\.body\.conv1", "backbone.bottom_up.stem.conv1"),
    (r"backbone\.body\.bn1", "backbone.bottom_up.stem.conv1.norm"),
    (r"backbone\.body\.layer(\d)", lambda m: f"backbone.bottom_up.res{int(m[1]) + 1}"),
    (r"\.bn(\d)", r".conv\1.norm"),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
    (r"fpn\.inner_blocks\.(\d)\.0", lambda m: f"fpn_lateral{int(m[1]) + 2}"),
    (r"fpn\.layer_blocks\.(\d)\.0", lambda m: f"fpn_output{int(m[1]) + 2}"),
    (r"rpn\.head\.conv\.0\.0", "proposal_generator.rpn_head.conv"),
    (r"rpn\.head\.cls_logits", "proposal_generator.rpn_head.objectness_logits"),
    (r"rpn\.head\.bbox_pred", "proposal_generator.rpn_head.anchor_deltas"),
    (r"fc([67])", lambda m: f"fc{int(m[1]) - 5}"),
    (r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}"),
    (r"mask_predictor\.conv5_mask", "mask_head.deconv"),
    (r"mask_predictor\.mask_fcn_logits", "mask_head.predictor"),
]
_RESHAPES = {
    "stem.conv1.weight": lambda t: t.flip(1),  # to BGR
    "cls_score": lambda t: t.roll(-1, 0),  # the background goes last
    "box_predictor.bbox_pred": lambda t: t[4:],  # and has no deltas or mask
    "deconv.weight": lambda t: pad(t, (0, 0, 0, 0, 0, 32)),  # as wide as the other mask layers
    "deconv.bias": lambda t: pad(t, (0, 32)),
    "mask_head.predictor.weight": lambda t: pad(t[1:], (0, 0, 0, 0, 0, 32)),
    "mask_head.predictor.bias": lambda t: t[1:],
}


def write_files(folder):
    """The config, and a checkpoint in the format of detectron2's model zoo."""
    weights = {}
    for name, tensor in small_detector().mask_rcnn().state_dict().items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = next((change(tensor) for part, change in _RESHAPES.items() if part in name), tensor).numpy()
    (folder / "base.yaml").write_text(BASE)
    (folder / "small.yaml").write_text(CONFIG)
    (folder / "small.pkl").write_bytes(pickle.dumps({"model": weights, "__author__": "tests"}, protocol=2))
    return folder / "small.yaml", folder / "small.pkl"


def predictor(config, weights, overrides=None):
    """detectron2's own way from those files to a model. With no `weights`, they are seeded random ones."""
    cfg = get_cfg()
    cfg.merge_from_file(str(config))
    settings = {"MODEL.DEVICE": "cpu", "MODEL.WEIGHTS": str(weights or ""), **(overrides or {})}
    cfg.merge_from_list([item for pair in settings.items() for item in pair])
    torch.manual_seed(0)
    return DefaultPredictor(cfg)


def predict(model, photos):
    instances = [model(photo[:, :, ::-1])["instances"] for photo in photos]
    return [found(i.pred_boxes.tensor, i.scores, i.pred_classes, i.get_fields().get("pred_masks")) for i in instances]

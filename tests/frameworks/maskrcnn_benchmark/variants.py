"""Narrow configs that between them use each of maskrcnn-benchmark's networks, and weights for them.

tests/data/maskrcnn_benchmark holds, for each, the keys and shapes of that framework's own model, and what that
returned for `PHOTOS` with these weights. A change here outdates those files.
"""

import zlib
from pathlib import Path

import numpy as np
import torch
import yaml

from support import seeded

DATA = Path(__file__).parents[2] / "data/maskrcnn_benchmark"
PHOTOS = [seeded.photo(201, 333, seed=1), seeded.photo(310, 130, seed=2)]  # the second meets MAX_SIZE_TEST

_SCALES = "(0.25, 0.125, 0.0625, 0.03125)"
_NARROW = {
    "INPUT.MIN_SIZE_TEST": 230,
    "INPUT.MAX_SIZE_TEST": 400,
    "INPUT.PIXEL_STD": [57.0, 58.0, 59.0],
    "MODEL.MASK_ON": True,
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 64,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RPN.POST_NMS_TOP_N_TEST": 40,
    "MODEL.RPN.ANCHOR_SIZES": "(48, 96, 160, 256, 400)",
    "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 25,
    "MODEL.ROI_BOX_HEAD.NUM_CLASSES": 4,
    "MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM": 16,
    "MODEL.ROI_MASK_HEAD.CONV_LAYERS": "(8, 12)",
}
_PYRAMID = _NARROW | {
    "DATALOADER.SIZE_DIVISIBILITY": 32,
    "MODEL.BACKBONE.CONV_BODY": "R-50-FPN",
    "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 16,
    "MODEL.RPN.USE_FPN": True,
    "MODEL.RPN.ANCHOR_STRIDE": "(4, 8, 16, 32, 64)",
    "MODEL.RPN.PRE_NMS_TOP_N_TEST": 200,
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 150,
    "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": "FPN2MLPFeatureExtractor",
    "MODEL.ROI_BOX_HEAD.PREDICTOR": "FPNPredictor",
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 5,
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 2,
    "MODEL.ROI_BOX_HEAD.POOLER_SCALES": _SCALES,
    "MODEL.ROI_MASK_HEAD.FEATURE_EXTRACTOR": "MaskRCNNFPNFeatureExtractor",
    "MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": False,
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 7,
    "MODEL.ROI_MASK_HEAD.POOLER_SCALES": _SCALES,
}
_STACKED_CONVS = {
    "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": "FPNXconv1fcFeatureExtractor",
    "MODEL.ROI_BOX_HEAD.PREDICTOR": "FPNPredictor",
    "MODEL.ROI_BOX_HEAD.CONV_HEAD_DIM": 8,
    "MODEL.ROI_BOX_HEAD.NUM_STACKED_CONVS": 2,
}
VARIANTS = {
    "c4": _NARROW | {"MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 6},  # which a shared trunk passes over
    "c4-dilated-unshared": _NARROW
    | {
        "MODEL.CLS_AGNOSTIC_BBOX_REG": True,
        "MODEL.RESNETS.RES5_DILATION": 2,
        "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
        "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 6,
        "MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": False,
        "MODEL.ROI_HEADS.NMS": 0.0,
        "DATALOADER.SIZE_DIVISIBILITY": 48,
    },
    "c5": _NARROW
    | _STACKED_CONVS
    | {
        "MODEL.MASK_ON": False,
        "MODEL.BACKBONE.CONV_BODY": "R-50-C5",
        "MODEL.RESNETS.BACKBONE_OUT_CHANNELS": 128,
        "MODEL.RPN.ANCHOR_STRIDE": "(32,)",
        "MODEL.ROI_BOX_HEAD.POOLER_SCALES": "(0.03125,)",
        "MODEL.ROI_HEADS.BBOX_REG_WEIGHTS": "(8.0, 9.0, 4.0, 6.0)",
    },
    "group-norm": _PYRAMID
    | _STACKED_CONVS
    | {
        "INPUT.TO_BGR255": False,
        "INPUT.PIXEL_MEAN": [0.485, 0.456, 0.406],
        "INPUT.PIXEL_STD": [0.229, 0.224, 0.225],
        "MODEL.GROUP_NORM.DIM_PER_GP": 4,
        "MODEL.GROUP_NORM.NUM_GROUPS": -1,
        "MODEL.GROUP_NORM.EPSILON": 0.01,
        "MODEL.RESNETS.STEM_FUNC": "StemWithGN",
        "MODEL.RESNETS.TRANS_FUNC": "BottleneckWithGN",
        "MODEL.FPN.USE_GN": True,
        "MODEL.ROI_BOX_HEAD.USE_GN": True,
        "MODEL.ROI_BOX_HEAD.DILATION": 2,
        "MODEL.ROI_MASK_HEAD.USE_GN": True,
        "MODEL.ROI_MASK_HEAD.DILATION": 2,
        "MODEL.ROI_MASK_HEAD.PREDICTOR": "MaskRCNNConv1x1Predictor",
    },
    "resnext-keypoints": _PYRAMID
    | {
        "MODEL.BACKBONE.CONV_BODY": "R-101-FPN",
        "MODEL.RESNETS.NUM_GROUPS": 2,
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
        "MODEL.FPN.USE_RELU": True,
        "MODEL.GROUP_NORM.NUM_GROUPS": 2,
        "MODEL.CLS_AGNOSTIC_BBOX_REG": True,
        "MODEL.ROI_BOX_HEAD.USE_GN": True,
        "MODEL.ROI_BOX_HEAD.POOLER_SCALES": "(0.25, 0.125, 0.0625)",
        "MODEL.KEYPOINT_ON": True,
        "MODEL.ROI_KEYPOINT_HEAD.SHARE_BOX_FEATURE_EXTRACTOR": False,
        "MODEL.ROI_KEYPOINT_HEAD.CONV_LAYERS": "(8, 8)",
        "MODEL.ROI_KEYPOINT_HEAD.POOLER_SCALES": _SCALES,
        "MODEL.ROI_KEYPOINT_HEAD.POOLER_RESOLUTION": 6,
    },
    "deformable": _PYRAMID
    | {"MODEL.RESNETS.STAGE_WITH_DCN": "(False, True, False, True)", "MODEL.RESNETS.DEFORMABLE_GROUPS": 2},
    "modulated": _PYRAMID
    | {
        "MODEL.RESNETS.STAGE_WITH_DCN": "(False, True, False, False)",
        "MODEL.RESNETS.WITH_MODULATED_DCN": True,
        "MODEL.RESNETS.NUM_GROUPS": 2,
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
    },
    "rpn-only": _PYRAMID | {"MODEL.RPN_ONLY": True, "MODEL.MASK_ON": False, "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 60},
}
_GAINS = {"bn3.weight": 0.2, "rpn.head.bbox_pred.weight": 0.05, "cls_logits.weight": 0.3, "bbox_pred.weight": 0.3}


def write_config(settings, path):
    config = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    path.write_text(yaml.safe_dump(config))
    return path


def weight(key, shape, shared_trunk):
    """Seeded by its key, so that a weight in the wrong place shows. Each layer keeps its input's scale."""
    seed = key.replace("mask.feature", "box.feature") if shared_trunk else key
    values = np.random.RandomState(zlib.crc32(seed.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        values -= values.mean(1, keepdims=True)  # or one class would win everywhere
        values *= (4 / np.prod(shape[1:])) ** 0.5
    else:
        values = 0.2 * values + key.endswith(("weight", "running_var"))
    gain = next((gain for end, gain in _GAINS.items() if key.endswith(end)), 1)
    # Batch norms whose variance is tiny show an epsilon that should not be there.
    if key.endswith(("stem.conv1.weight", "stem.bn1.running_mean", "stem.bn1.running_var")):
        gain = 1e-4 if key.endswith("var") else 1e-2
    return torch.from_numpy(gain * values).float()


def weights(name, shapes):
    shared_trunk = VARIANTS[name].get("MODEL.ROI_MASK_HEAD.SHARE_BOX_FEATURE_EXTRACTOR", True)
    return {key: weight(key, shape, shared_trunk) for key, shape in shapes.items()}

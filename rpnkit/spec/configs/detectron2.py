"""detectron2's YAML. The defaults are those of its `config/defaults.py`."""

from typing import Any

from rpnkit.spec.configs.loading import Unreadable
from rpnkit.spec.configs.settings import Settings, shown

# Keys that maskrcnn-benchmark, whose files look alike, does not have.
MARKERS = """
VERSION MODEL.WEIGHTS MODEL.ANCHOR_GENERATOR MODEL.PROPOSAL_GENERATOR MODEL.LOAD_PROPOSALS MODEL.BACKBONE.NAME
MODEL.FPN.IN_FEATURES MODEL.RESNETS.DEPTH MODEL.RESNETS.OUT_FEATURES MODEL.ROI_HEADS.NAME MODEL.ROI_HEADS.NUM_CLASSES
MODEL.RPN.IN_FEATURES MODEL.RPN.HEAD_NAME MODEL.RPN.BBOX_REG_WEIGHTS MODEL.RPN.PRE_NMS_TOPK_TEST
MODEL.RPN.POST_NMS_TOPK_TEST MODEL.RPN.PRE_NMS_TOPK_TRAIN MODEL.RPN.POST_NMS_TOPK_TRAIN
"""
_HARMLESS = {
    "MODEL.RPN.": """HEAD_NAME BOUNDARY_THRESH IOU_THRESHOLDS IOU_LABELS BATCH_SIZE_PER_IMAGE POSITIVE_FRACTION
    BBOX_REG_LOSS_TYPE BBOX_REG_LOSS_WEIGHT SMOOTH_L1_BETA LOSS_WEIGHT CONV_DIMS PRE_NMS_TOPK_TRAIN
    POST_NMS_TOPK_TRAIN""",
    "MODEL.ANCHOR_GENERATOR.": "ANGLES",  # only the rotated generator reads it
}
ARCHITECTURES = ("GeneralizedRCNN", "ProposalNetwork", "PanopticFPN")
_STOCK_BACKBONES = ("build_resnet_backbone", "build_resnet_fpn_backbone", "build_retinanet_resnet_fpn_backbone")
_STOCK_STRIDES = {f"res{n}": 2**n for n in range(2, 6)} | {f"p{n}": 2**n for n in range(2, 8)}


def translate(settings: Settings, dialect: str) -> dict[str, Any]:
    settings.insist("MODEL.META_ARCHITECTURE", *ARCHITECTURES, otherwise="that model has no RPN that we know")
    settings.insist(
        "MODEL.ANCHOR_GENERATOR.NAME", "DefaultAnchorGenerator", otherwise="rotated or custom anchors are not supported"
    )
    settings.insist("MODEL.PROPOSAL_GENERATOR.NAME", "RPN", otherwise="the model has no RPN of the ordinary kind")
    features = settings.items("MODEL.RPN.IN_FEATURES", ["res4"])
    sizes = per_level(settings.items("MODEL.ANCHOR_GENERATOR.SIZES", [32, 64, 128, 256, 512]), len(features))
    ratios = per_level(settings.items("MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", [0.5, 1.0, 2.0]), len(features))
    fields = settings.copy(
        pre_nms_top_n=("MODEL.RPN.PRE_NMS_TOPK_TEST", 6000),
        post_nms_top_n=("MODEL.RPN.POST_NMS_TOPK_TEST", 1000),
        fpn_post_nms_top_n=("MODEL.RPN.POST_NMS_TOPK_TEST", 1000),
        nms_thresh=("MODEL.RPN.NMS_THRESH", 0.7),
        min_size=("MODEL.PROPOSAL_GENERATOR.MIN_SIZE", 0),
        box_weights=("MODEL.RPN.BBOX_REG_WEIGHTS", [1.0] * 4),
        anchor_offset=("MODEL.ANCHOR_GENERATOR.OFFSET", 0.0),
    )
    strides = _strides(settings, features)
    settings.check_unread(_HARMLESS, closed=["MODEL.RPN.", "MODEL.ANCHOR_GENERATOR.", "MODEL.PROPOSAL_GENERATOR."])
    return fields | {
        "dialect": dialect,
        "strides": strides,
        "anchor_sizes": sizes,
        "aspect_ratios": ratios[0] if all(row == ratios[0] for row in ratios) else ratios,
    }


def per_level(values: list[Any], levels: int) -> list[Any]:
    """A flat list, or a single inner one, serves every level."""
    rows = values if isinstance(values[0], list | tuple) else [values]
    return rows * levels if len(rows) == 1 else rows


def _strides(settings: Settings, features: list[Any]) -> list[int] | Unreadable:
    """The config holds no strides. Only the stock backbones are known to name each map after the logarithm of one."""
    backbone = settings.get("MODEL.BACKBONE.NAME", _STOCK_BACKBONES[0])
    known = _STOCK_STRIDES | ({"res5": 16} if settings.get("MODEL.RESNETS.RES5_DILATION", 1) == 2 else {})
    if backbone in _STOCK_BACKBONES and all(isinstance(name, str) and name in known for name in features):
        return [known[name] for name in features]
    return Unreadable(
        f"are not known for the maps {shown(features)} of the backbone {shown(backbone)}. Give those of its "
        "output_shape(), one for each of MODEL.RPN.IN_FEATURES, as in --set strides=[4,8,16,32,64]."
    )

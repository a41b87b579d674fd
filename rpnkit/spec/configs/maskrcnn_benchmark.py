"""maskrcnn-benchmark's YAML. The defaults are those of its `config/defaults.py`."""

from typing import Any

from rpnkit.errors import InputError
from rpnkit.spec.configs.settings import Settings

# Keys that detectron2, whose files look alike, does not have.
MARKERS = """
MODEL.WEIGHT MODEL.RPN_ONLY MODEL.RETINANET_ON MODEL.FBNET MODEL.BACKBONE.CONV_BODY MODEL.ROI_HEADS.USE_FPN
MODEL.RESNETS.BACKBONE_OUT_CHANNELS MODEL.ROI_BOX_HEAD.NUM_CLASSES MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR
MODEL.RPN.USE_FPN MODEL.RPN.ANCHOR_SIZES MODEL.RPN.ANCHOR_STRIDE MODEL.RPN.ASPECT_RATIOS MODEL.RPN.MIN_SIZE
MODEL.RPN.PRE_NMS_TOP_N_TEST MODEL.RPN.POST_NMS_TOP_N_TEST MODEL.RPN.FPN_POST_NMS_TOP_N_TEST MODEL.RPN.RPN_HEAD
MODEL.RPN.PRE_NMS_TOP_N_TRAIN MODEL.RPN.POST_NMS_TOP_N_TRAIN MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN
DATALOADER.SIZE_DIVISIBILITY INPUT.TO_BGR255 TEST.IMS_PER_BATCH
"""
_HARMLESS = {
    "MODEL.RPN.": """STRADDLE_THRESH FG_IOU_THRESHOLD BG_IOU_THRESHOLD BATCH_SIZE_PER_IMAGE POSITIVE_FRACTION RPN_HEAD
    PRE_NMS_TOP_N_TRAIN POST_NMS_TOP_N_TRAIN FPN_POST_NMS_TOP_N_TRAIN FPN_POST_NMS_PER_BATCH"""
}


def translate(settings: Settings, dialect: str) -> dict[str, Any]:
    settings.insist("MODEL.RETINANET_ON", False, otherwise="RetinaNet has no RPN")
    settings.insist("MODEL.META_ARCHITECTURE", "GeneralizedRCNN", otherwise="that model has no RPN that we know")
    strides = settings.numbers("MODEL.RPN.ANCHOR_STRIDE", [16])
    sizes = settings.items("MODEL.RPN.ANCHOR_SIZES", [32, 64, 128, 256, 512])
    fields = settings.copy(
        aspect_ratios=("MODEL.RPN.ASPECT_RATIOS", [0.5, 1.0, 2.0]),
        pre_nms_top_n=("MODEL.RPN.PRE_NMS_TOP_N_TEST", 6000),
        post_nms_top_n=("MODEL.RPN.POST_NMS_TOP_N_TEST", 1000),
        fpn_post_nms_top_n=("MODEL.RPN.FPN_POST_NMS_TOP_N_TEST", 2000),
        nms_thresh=("MODEL.RPN.NMS_THRESH", 0.7),
        min_size=("MODEL.RPN.MIN_SIZE", 0),
    )
    fields["nms_inclusive"] = settings.get("MODEL.DEVICE", "cuda") == "cpu"  # its CPU NMS suppresses on >=
    uses_fpn = settings.flag("MODEL.RPN.USE_FPN", False)
    settings.check_unread(_HARMLESS, closed=["MODEL.RPN."])

    if len(strides) != (len(sizes) if uses_fpn else 1):
        raise InputError(
            f"MODEL.RPN.ANCHOR_STRIDE has {len(strides)} entries, but with MODEL.RPN.USE_FPN {uses_fpn} it needs "
            + (f"{len(sizes)}, one for each of MODEL.RPN.ANCHOR_SIZES." if uses_fpn else "one.")
        )
    if len(strides) > 1:
        per_level = [size if isinstance(size, list | tuple) else [size] for size in sizes]
        return fields | {"dialect": dialect, "strides": strides, "anchor_sizes": per_level}
    # One level is never merged, and its own cap applies only if it is positive and NMS runs.
    limits = (fields["post_nms_top_n"], fields["nms_thresh"])
    uncapped = any(isinstance(value, int | float) and value <= 0 for value in limits)
    fields["fpn_post_nms_top_n"] = fields["pre_nms_top_n" if uncapped else "post_nms_top_n"]
    return fields | {"dialect": dialect, "strides": strides, "anchor_sizes": [sizes]}

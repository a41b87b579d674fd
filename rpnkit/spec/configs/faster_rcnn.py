"""The YAML of py-faster-rcnn and of tf-faster-rcnn, which grew from it. The defaults are those of their `config.py`."""

from typing import Any

import numpy as np

from rpnkit.errors import InputError
from rpnkit.spec.anchors import cell_anchors
from rpnkit.spec.configs.loading import Unreadable
from rpnkit.spec.configs.settings import Settings, shown
from rpnkit.spec.dialects import DIALECTS

# Keys that only one of the two has.
TF_MARKERS = """
POOLING_MODE POOLING_SIZE ANCHOR_SCALES ANCHOR_RATIOS RPN_CHANNELS USE_E2E_TF RESNET MOBILENET TEST.MODE TEST.RPN_TOP_N
TRAIN.LEARNING_RATE TRAIN.STEPSIZE TRAIN.DISPLAY TRAIN.DOUBLE_BIAS TRAIN.USE_GT TRAIN.SNAPSHOT_PREFIX
"""
PY_MARKERS = "TEST.RPN_MIN_SIZE TRAIN.RPN_MIN_SIZE TRAIN.SNAPSHOT_INFIX TRAIN.USE_PREFETCH MODELS_DIR"
_HARMLESS = {"TEST.": "HAS_RPN SCALES MAX_SIZE NMS SVM BBOX_REG PROPOSAL_METHOD MODE RPN_TOP_N", "": "USE_E2E_TF"}
_STRIDE = 16  # both keep it in their networks' code, not in the config; it is also the unit of the scales


def tf_dialect(settings: Settings) -> str:
    """Which of its three proposal layers tf-faster-rcnn runs."""
    settings.insist("TEST.MODE", "nms", "top", otherwise="tf-faster-rcnn has the modes 'nms' and 'top'")
    if settings.get("TEST.MODE", "nms") == "top":
        return "tf-faster-rcnn-top"
    return "tf-faster-rcnn-graph" if settings.flag("USE_E2E_TF", True) else "tf-faster-rcnn"


def translate(settings: Settings, dialect: str) -> dict[str, Any]:
    rules = DIALECTS[dialect]
    if rules.size_test:  # only py-faster-rcnn can run without an RPN
        settings.insist("TEST.HAS_RPN", True, otherwise="the model has no RPN")
    sizes = [_STRIDE * scale for scale in settings.numbers("ANCHOR_SCALES", [8, 16, 32])]
    ratios = settings.numbers("ANCHOR_RATIOS", [0.5, 1.0, 2.0])
    fields = settings.copy(
        pre_nms_top_n=("TEST.RPN_PRE_NMS_TOP_N", 6000),
        post_nms_top_n=("TEST.RPN_POST_NMS_TOP_N", 300),
        nms_thresh=("TEST.RPN_NMS_THRESH", 0.7),
        min_size=("TEST.RPN_MIN_SIZE", 16 if rules.size_test else 0),
    )
    if rules.size_test:
        fields["min_size"] = _scaled_min_size(settings, fields["min_size"])
    on_cpu = not settings.flag("USE_GPU_NMS", True)
    if rules.nms == "never":
        top_n = ("TEST.RPN_TOP_N", 5000)
        fields |= settings.copy(pre_nms_top_n=top_n, post_nms_top_n=top_n) | {"nms_thresh": 1.0}
        anchors = cell_anchors(rules, _STRIDE, tuple(sizes[:256]), tuple(ratios[:256]), 0)
        if settings.flag("USE_E2E_TF", True) and (anchors != np.trunc(anchors)).any():
            raise InputError(
                "With TEST.MODE 'top', USE_E2E_TF truncates these ANCHOR_SCALES' anchors, which is not supported. "
                "Pass --set USE_E2E_TF=False for the anchors of the NumPy layer."
            )
    elif rules.top_k != "never":  # the graph has TensorFlow's NMS
        fields["nms_inclusive"] = on_cpu  # the Cython NMS suppresses on >=
        if isinstance(fields["post_nms_top_n"], int) and fields["post_nms_top_n"] <= 0:  # no limit
            fields["post_nms_top_n"] = fields["pre_nms_top_n"]
    settings.check_unread(_HARMLESS, closed=["TEST.RPN_"])
    anchoring = {"strides": [_STRIDE], "anchor_sizes": [sizes], "aspect_ratios": ratios}
    return fields | anchoring | {"dialect": dialect, "fpn_post_nms_top_n": fields["post_nms_top_n"]}


def _scaled_min_size(settings: Settings, min_size: Any) -> Any:
    """py-faster-rcnn tests sizes in the photo's own pixels, and a post-processor never learns how it was resized."""
    scale = settings.get("IM_SCALE", None)
    if type(min_size) not in (int, float) or not 0 < min_size < 1e9:  # no test, or one that the spec refuses
        return min_size
    if scale is None:
        return Unreadable(
            f"is TEST.RPN_MIN_SIZE, {min_size}, times the factor by which a photo is resized, and the config does not "
            "hold that. Give it, as in --set IM_SCALE=1.6 for a shorter side of 375 resized to 600."
        )
    if type(scale) not in (int, float) or not 0 < scale < 1e9:
        raise InputError(f"IM_SCALE is {shown(scale)}, but must be a positive number: resized side / original side.")
    return min_size * scale

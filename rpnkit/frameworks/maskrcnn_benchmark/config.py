"""The keys of maskrcnn-benchmark that decide what its detector returns. The defaults are those of its last release."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from rpnkit.errors import InputError
from rpnkit.frameworks.live.refusals import refuse
from rpnkit.spec import ProposalSpec
from rpnkit.spec.configs import proposals_of
from rpnkit.spec.configs.settings import Settings, flatten, shown

DIALECT = "maskrcnn-benchmark"
RES5 = "ResNet50Conv5ROIFeatureExtractor"
CLASSES = "MODEL.ROI_BOX_HEAD.NUM_CLASSES"
CHANNELS = "MODEL.RESNETS.BACKBONE_OUT_CHANNELS"
_EARLIER_CHANNELS = "MODEL.BACKBONE.OUT_CHANNELS"  # its name until March 2019
_LARGEST = 1 << 15  # of any width or count

_POOLER = {"POOLER_RESOLUTION": 14, "POOLER_SAMPLING_RATIO": 0, "POOLER_SCALES": [1 / 16]}
_DEFAULTS = {
    "INPUT": {
        "MIN_SIZE_TEST": 800,
        "MAX_SIZE_TEST": 1333,
        "PIXEL_MEAN": [102.9801, 115.9465, 122.7717],
        "PIXEL_STD": [1.0, 1.0, 1.0],
        "TO_BGR255": True,
    },
    "DATALOADER": {"SIZE_DIVISIBILITY": 0},
    "TEST": {"BBOX_AUG": {"ENABLED": False}},
    "MODEL": {
        "RPN_ONLY": False,
        "MASK_ON": False,
        "KEYPOINT_ON": False,
        "CLS_AGNOSTIC_BBOX_REG": False,
        "BACKBONE": {"CONV_BODY": "R-50-C4"},
        "FPN": {"USE_GN": False, "USE_RELU": False},
        "GROUP_NORM": {"DIM_PER_GP": -1, "NUM_GROUPS": 32, "EPSILON": 1e-5},
        "RESNETS": {
            "NUM_GROUPS": 1,
            "WIDTH_PER_GROUP": 64,
            "STRIDE_IN_1X1": True,
            "TRANS_FUNC": "BottleneckWithFixedBatchNorm",
            "STEM_FUNC": "StemWithFixedBatchNorm",
            "RES5_DILATION": 1,
            "BACKBONE_OUT_CHANNELS": 1024,
            "RES2_OUT_CHANNELS": 256,
            "STEM_OUT_CHANNELS": 64,
            "STAGE_WITH_DCN": [False] * 4,
            "WITH_MODULATED_DCN": False,
            "DEFORMABLE_GROUPS": 1,
        },
        "RPN": {"RPN_HEAD": "SingleConvRPNHead"},
        "ROI_HEADS": {
            "BBOX_REG_WEIGHTS": [10.0, 10.0, 5.0, 5.0],
            "SCORE_THRESH": 0.05,
            "NMS": 0.5,
            "DETECTIONS_PER_IMG": 100,
        },
        "ROI_BOX_HEAD": {
            **_POOLER,
            "FEATURE_EXTRACTOR": RES5,
            "PREDICTOR": "FastRCNNPredictor",
            "NUM_CLASSES": 81,
            "MLP_HEAD_DIM": 1024,
            "USE_GN": False,
            "DILATION": 1,
            "CONV_HEAD_DIM": 256,
            "NUM_STACKED_CONVS": 4,
        },
        "ROI_MASK_HEAD": {
            **_POOLER,
            "FEATURE_EXTRACTOR": RES5,
            "PREDICTOR": "MaskRCNNC4Predictor",
            "CONV_LAYERS": [256] * 4,
            "SHARE_BOX_FEATURE_EXTRACTOR": True,
            "POSTPROCESS_MASKS": False,
            "DILATION": 1,
            "USE_GN": False,
        },
        "ROI_KEYPOINT_HEAD": {
            **_POOLER,
            "FEATURE_EXTRACTOR": "KeypointRCNNFeatureExtractor",
            "PREDICTOR": "KeypointRCNNPredictor",
            "CONV_LAYERS": [512] * 8,
            "NUM_CLASSES": 17,
            "SHARE_BOX_FEATURE_EXTRACTOR": True,
        },
    },
}
# Read only in training, in evaluation, by a model that is refused, or by nothing.
_HARMLESS = {
    "INPUT.": """MIN_SIZE_TRAIN MAX_SIZE_TRAIN BRIGHTNESS CONTRAST SATURATION HUE HORIZONTAL_FLIP_PROB_TRAIN
    VERTICAL_FLIP_PROB_TRAIN""",
    "TEST.": "EXPECTED_RESULTS EXPECTED_RESULTS_SIGMA_TOL IMS_PER_BATCH DETECTIONS_PER_IMG",
    "TEST.BBOX_AUG.": "H_FLIP SCALES MAX_SIZE SCALE_H_FLIP",
    "MODEL.": "WEIGHT RETINANET FBNET RPN BACKBONE.FREEZE_CONV_BODY_AT BACKBONE.USE_GN",  # `proposals_of` checks RPN
    "MODEL.ROI_HEADS.": "USE_FPN FG_IOU_THRESHOLD BG_IOU_THRESHOLD BATCH_SIZE_PER_IMAGE POSITIVE_FRACTION",
    "MODEL.ROI_MASK_HEAD.": "MLP_HEAD_DIM RESOLUTION POSTPROCESS_MASKS_THRESHOLD",
    "MODEL.ROI_KEYPOINT_HEAD.": "MLP_HEAD_DIM RESOLUTION",
}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "a name"}


class Config:
    """A config over the defaults, by dotted key. Each value has the type of its default."""

    def __init__(self, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
        if foreign := [key for key in overrides if "." not in key]:
            raise InputError(f"With weights, --set takes {DIALECT}'s own keys, such as {CLASSES}, not {foreign[0]!r}.")
        settings, defaults = Settings(config, overrides), dict(flatten(_DEFAULTS))
        defaults[CHANNELS] = settings.get(_EARLIER_CHANNELS, defaults[CHANNELS])
        self.values = {key: settings.get(key, default) for key, default in defaults.items()}
        self.proposals = proposals_of(ProposalSpec, settings, DIALECT)
        settings.check_unread(_HARMLESS, closed=["MODEL.", "INPUT.", "TEST."])
        for key, default in flatten(_DEFAULTS):
            self._check_type(key, default)
        if self["TEST.BBOX_AUG.ENABLED"]:
            refuse("test-time augmentation", "Do without it: --set TEST.BBOX_AUG.ENABLED=false.")

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def size(self, key: str, least: int = 1) -> int:
        """A width or a count."""
        if not least <= self[key] <= _LARGEST:
            self.reject(key, f"from {least} to {_LARGEST}")
        return self[key]

    def sizes(self, key: str) -> list[int]:
        if not all(1 <= value <= _LARGEST for value in self[key]):
            self.reject(key, f"a list of numbers from 1 to {_LARGEST}")
        return self[key]

    def choice(self, key: str, supported: Collection[str], remedy: str = "") -> str:
        if self[key] not in supported:
            refuse(f"{key} {shown(self[key])}", f"It has {', '.join(supported)}. {remedy}".strip())
        return self[key]

    def reject(self, key: str, expected: str) -> NoReturn:
        raise InputError(f"{key} is {shown(self[key])}, but must be {expected}.")

    def _check_type(self, key: str, default: Any) -> None:
        value, is_list = self[key], isinstance(default, list)
        kind = type(default[0] if is_list else default)
        items = value if isinstance(value, list | tuple) else [value]
        fits = all(type(item) is kind or (kind is float and type(item) is int) for item in items)
        if not (fits and items and is_list == (items is value)):
            self.reject(key, f"a list like {default}" if is_list else _KINDS[kind])

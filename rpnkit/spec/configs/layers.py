"""The `TRAIN.*` and `TEST.*` settings of tf-faster-rcnn's two layers, under its key names in lower case."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from rpnkit.files import StrPath
from rpnkit.spec import limits
from rpnkit.spec.configs.loading import load_yaml
from rpnkit.spec.configs.settings import Settings
from rpnkit.spec.record import Fraction, Integer, Number, Positive, Record

_Count = Annotated[Integer, Field(le=limits.MAX_K)]  # 0 or less is no limit


class ProposalSettings(Record):
    """`TEST.*`."""

    title: ClassVar[str] = "settings"

    rpn_pre_nms_top_n: _Count = 6000
    rpn_post_nms_top_n: _Count = 300
    rpn_nms_thresh: Fraction = 0.7


class TrainSettings(ProposalSettings):
    """`TRAIN.*`."""

    rpn_pre_nms_top_n: _Count = 12000
    rpn_post_nms_top_n: _Count = 2000
    use_gt: bool = False
    batch_size: Annotated[_Count, Field(ge=1)] = 128
    fg_fraction: Fraction = 0.25
    fg_thresh: Fraction = 0.5
    bg_thresh_hi: Fraction = 0.5
    bg_thresh_lo: Fraction = 0.1
    bbox_normalize_targets_precomputed: bool = True
    bbox_normalize_means: tuple[Number, Number, Number, Number] = (0.0, 0.0, 0.0, 0.0)
    bbox_normalize_stds: tuple[Positive, Positive, Positive, Positive] = (0.1, 0.1, 0.2, 0.2)
    bbox_inside_weights: tuple[Number, Number, Number, Number] = (1.0, 1.0, 1.0, 1.0)

    @model_validator(mode="after")
    def _check(self) -> "TrainSettings":
        if self.bg_thresh_lo > self.bg_thresh_hi:
            raise ValueError(f"bg_thresh_lo is {self.bg_thresh_lo}, above bg_thresh_hi, {self.bg_thresh_hi}.")
        return self


class LayerSettings(Record):
    """What the layers read from tf-faster-rcnn's global `cfg`, with its defaults."""

    title: ClassVar[str] = "settings"

    train: TrainSettings = Field(default_factory=TrainSettings)
    test: ProposalSettings = Field(default_factory=ProposalSettings)
    use_gpu_nms: bool = True  # False is its Cython NMS, which suppresses on >=

    @classmethod
    def from_config(cls, config: StrPath | Mapping[str, Any]) -> "LayerSettings":
        """From upstream's `cfg` object, or one of its YAML files."""
        given = Settings(config if isinstance(config, Mapping) else load_yaml(config), {})
        data = cls().to_dict()
        for phase in ("train", "test"):
            data[phase] = {key: given.get(f"{phase}.{key}".upper(), default) for key, default in data[phase].items()}
        data["use_gpu_nms"] = given.get("USE_GPU_NMS", True)
        given.check_unread({"TRAIN.": "BBOX_NORMALIZE_TARGETS RPN_BBOX_INSIDE_WEIGHTS RPN_FG_FRACTION"})
        return cls.from_dict(data)

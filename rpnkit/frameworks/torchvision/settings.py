"""The settings of a torchvision model that its checkpoint does not hold, by the names that `--set` takes."""

from collections.abc import Mapping
from functools import reduce
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FrozenBatchNorm2d

from rpnkit.errors import InputError
from rpnkit.spec import limits
from rpnkit.spec.record import Fraction, Integer, Number, Positive, Record

_Side = Annotated[Integer, Field(ge=1, le=limits.MAX_SIDE)]
_Count = Annotated[Integer, Field(ge=1, le=limits.MAX_K)]
_PerCell = Annotated[tuple[Positive, ...], Field(min_length=1, max_length=limits.MAX_ANCHORS_PER_CELL)]
_PerLevel = _PerCell | Annotated[tuple[_PerCell, ...], Field(min_length=1, max_length=limits.MAX_LEVELS)]


class Settings(Record):
    """The names are those of torchvision's constructor, where it has one."""

    title: ClassVar[str] = "--set for a torchvision model"

    min_size: _Side
    max_size: Annotated[Integer, Field(ge=1)]
    fixed_size: tuple[_Side, _Side] | None
    size_divisible: Annotated[Integer, Field(ge=1, le=limits.MAX_STRIDE)]
    image_mean: Annotated[tuple[Number, ...], Field(min_length=1)]
    image_std: Annotated[tuple[Positive, ...], Field(min_length=1)]
    norm_eps: Annotated[Number, Field(ge=0)] | None
    anchor_sizes: _PerLevel
    aspect_ratios: _PerLevel
    rpn_pre_nms_top_n_test: _Count
    rpn_post_nms_top_n_test: _Count
    rpn_nms_thresh: Fraction
    rpn_score_thresh: Number
    rpn_min_size: Annotated[Number, Field(ge=0)]
    box_score_thresh: Annotated[Number, Field(le=1)]
    box_nms_thresh: Fraction
    box_detections_per_img: _Count
    bbox_reg_weights: tuple[Positive, Positive, Positive, Positive]


_ATTRIBUTES = {
    "max_size": "transform.max_size",
    "fixed_size": "transform.fixed_size",
    "size_divisible": "transform.size_divisible",
    "image_mean": "transform.image_mean",
    "image_std": "transform.image_std",
    "rpn_nms_thresh": "rpn.nms_thresh",
    "rpn_score_thresh": "rpn.score_thresh",
    "rpn_min_size": "rpn.min_size",
    "box_score_thresh": "roi_heads.score_thresh",
    "box_nms_thresh": "roi_heads.nms_thresh",
    "box_detections_per_img": "roi_heads.detections_per_img",
    "bbox_reg_weights": "roi_heads.box_coder.weights",
}
_READ_BY = {"resize": ("min_size", "max_size", "fixed_size"), "normalize": ("image_mean", "image_std")}


def read_settings(model: GeneralizedRCNN) -> dict[str, Any]:
    """Every key of `Settings`, in its order, with the value that `model` has."""
    values = {key: reduce(getattr, path.split("."), model) for key, path in _ATTRIBUTES.items()}
    values |= {
        "min_size": model.transform.min_size[-1],
        "norm_eps": next((norm.eps for norm in _norms(model)), None),
        "anchor_sizes": model.rpn.anchor_generator.sizes,
        "aspect_ratios": model.rpn.anchor_generator.aspect_ratios,
        "rpn_pre_nms_top_n_test": model.rpn._pre_nms_top_n["testing"],  # no public name has these
        "rpn_post_nms_top_n_test": model.rpn._post_nms_top_n["testing"],
    }
    return {key: values[key] for key in Settings.model_fields}


def change_settings(model: GeneralizedRCNN, overrides: Mapping[str, Any]) -> None:
    """Apply `overrides` to `model`, which must be a view, borrowed, or our own."""
    if not overrides:
        return
    if not isinstance(model.transform, GeneralizedRCNNTransform):
        raise InputError("--set needs torchvision's own transform. Change the function that builds the model instead.")
    settings = Settings.from_dict({**read_settings(model), **overrides})
    if "bbox_reg_weights" in overrides:
        model.roi_heads.box_coder = type(model.roi_heads.box_coder)(settings.bbox_reg_weights)  # a view shares it
    for key in overrides.keys() & _ATTRIBUTES.keys():
        *owners, name = _ATTRIBUTES[key].split(".")
        setattr(reduce(getattr, owners, model), name, getattr(settings, key))
    model.transform.min_size = (settings.min_size,)
    model.rpn._pre_nms_top_n["testing"] = settings.rpn_pre_nms_top_n_test
    model.rpn._post_nms_top_n["testing"] = settings.rpn_post_nms_top_n_test
    if "norm_eps" in overrides and settings.norm_eps is not None:
        for norm in _norms(model):
            norm.eps = settings.norm_eps
    if overrides.keys() & {"anchor_sizes", "aspect_ratios"}:
        anchors, levels = AnchorGenerator(settings.anchor_sizes, settings.aspect_ratios), model.rpn.anchor_generator
        if not len(anchors.sizes) == len(anchors.aspect_ratios) == len(levels.sizes):
            raise InputError(
                f"The model has {len(levels.sizes)} feature maps, but anchor_sizes has {len(anchors.sizes)} levels "
                f"and aspect_ratios {len(anchors.aspect_ratios)}. Give one list a level, such as [[32], [64], ...]."
            )
        model.rpn.anchor_generator = anchors


def require_effect(overrides: Mapping[str, Any], switched_off: frozenset[str]) -> None:
    """Refuse a key that only a step of the transform would read, where that step is switched off."""
    for step, keys in _READ_BY.items():
        if step in switched_off and (idle := [key for key in keys if key in overrides]):
            raise InputError(
                f"--set {idle[0]} would do nothing, since this model's transform has its {step} switched off. "
                "Switch that on in the function that builds the model."
            )


def _norms(model: nn.Module) -> list[Any]:
    """The frozen norms, whose eps torchvision's own weights change, or else the ordinary ones."""
    frozen = [module for module in model.modules() if isinstance(module, FrozenBatchNorm2d)]
    return frozen or [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]

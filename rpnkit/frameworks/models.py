"""The adapters, and finding the one for a live model or a config file."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from rpnkit.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from rpnkit.reference import Detector


class Adapter(NamedTuple):
    """A package here, with those of these functions that apply. The first two return a `Source`.

    - `as_source(model, overrides, proposals_only)`, for a live model
    - `config_source(path, config, checkpoint, overrides, proposals_only)`; `config` is None for a Python file
    - `accelerate(model)`
    """

    package: str
    dialect: str | None = None  # of the config files that it builds models from
    model_homes: tuple[str, ...] = ()  # the modules of its models' base classes, so that asking imports no framework
    requires: str | None = None  # the framework's own package, where building a model needs it

    def load(self) -> ModuleType:
        return import_module(f"rpnkit.frameworks.{self.package}")


ADAPTERS = (
    Adapter("torchvision", None, ("torchvision.models.detection.generalized_rcnn",)),
    Adapter("detectron2", "detectron2", ("detectron2.modeling.meta_arch.rcnn",), "detectron2"),
    Adapter("mmdetection", "mmdetection", ("mmdet.models.detectors.base", "mmdet.models.mot.base"), "mmdet"),
    Adapter("maskrcnn_benchmark", "maskrcnn-benchmark"),
)
# By the start of the module that defines a base class.
_OTHER_FAMILIES = {
    "a one-stage detector": (
        *(f"torchvision.models.detection.{name}" for name in ("retinanet", "fcos", "ssd")),
        *(f"detectron2.modeling.meta_arch.{name}" for name in ("retinanet", "dense_detector", "fcos")),
        *("ultralytics.", "yolox.", "yolov5.", "effdet."),
    ),
    "a query-based detector": (
        *(
            f"transformers.models.{name}"
            for name in ("detr", "deformable_detr", "conditional_detr", "rt_detr", "yolos")
        ),
        *("detrex.", "rfdetr.", "mask2former."),
    ),
}
ONE_STAGE_ADVICE = (
    "rpnkit takes two-stage detectors, whose RPN proposes boxes: give a Faster or Mask R-CNN, "
    "or export this model with its framework's own ONNX route."
)
OWN_NETWORK_ROUTE = (
    "For another framework, put rpnkit.export.Proposals(spec) after your own backbone and RPN head, "
    "and give that module as FILE.py:function."
)


def is_supported(model: Any) -> bool:
    """Whether `model` is an R-CNN of a framework that has an adapter. `adapt` may still refuse a part of it."""
    return _adapter_for(model) is not None


def adapt(model: nn.Module, proposals_only: bool = False) -> Detector:
    """`model` as specs and plain networks, in eval mode. They share its weights, and `model` is left as it is.

    Raises:
        InputError: naming the part of `model` that would not be reproduced.
    """
    return adapter_of(model).as_source(model, {}, proposals_only).detector


def accelerate(model: nn.Module) -> nn.Module:
    """A new model with the weights, call and outputs of `model`, whose irregular stages are ours in eval mode."""
    adapter = adapter_of(model)
    if not hasattr(adapter, "accelerate"):
        raise InputError(f"accelerate does not take this framework's {type(model).__name__}. Export it instead.")
    return adapter.accelerate(model)


def adapter_of(model: Any) -> ModuleType:
    if adapter := _adapter_for(model):
        return adapter.load()
    name, parts = type(model).__name__, getattr(model, "_modules", {})
    if wrapped := [key for key, part in parts.items() if is_supported(part)]:
        raise InputError(f"{name} only wraps a detector. Give the model that it wraps, its attribute {wrapped[0]!r}.")
    for part in (model, *parts.values()):
        if family := _other_family(part):
            raise InputError(f"{type(part).__name__} is {family}. {ONE_STAGE_ADVICE}")
    raise InputError(f"{name} is not a Faster or Mask R-CNN of a framework that rpnkit knows. {OWN_NETWORK_ROUTE}")


def _homes(model: Any) -> list[str]:
    return [base.__module__ for base in type(model).__mro__]


def _adapter_for(model: Any) -> Adapter | None:
    return next((adapter for home in _homes(model) for adapter in ADAPTERS if home in adapter.model_homes), None)


def _other_family(model: Any) -> str | None:
    homes = _homes(model)
    return next(
        (family for family, starts in _OTHER_FAMILIES.items() if any(h.startswith(starts) for h in homes)), None
    )

"""Finding the adapter for a live model. An adapter is a package here, with `as_source` and `accelerate`."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rpnkit.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from rpnkit.reference import Detector

# By the module that defines a base class of the model, so that asking imports no framework.
_ADAPTERS = {
    "torchvision.models.detection.generalized_rcnn": "torchvision",
    "detectron2.modeling.meta_arch.rcnn": "detectron2",
}
_ONE_STAGE = (
    *(f"torchvision.models.detection.{name}" for name in ("retinanet", "fcos", "ssd")),
    *(f"detectron2.modeling.meta_arch.{name}" for name in ("retinanet", "dense_detector")),
)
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
    return _adapter_name(model) is not None


def adapt(model: nn.Module, proposals_only: bool = False) -> Detector:
    """`model` as specs and plain networks, in eval mode. They share its weights, and `model` is left as it is.

    Raises:
        InputError: naming the part of `model` that would not be reproduced.
    """
    return adapter_of(model).as_source(model, {}, proposals_only).detector


def accelerate(model: nn.Module) -> nn.Module:
    """A new model with the weights, call and outputs of `model`, whose irregular stages are ours in eval mode."""
    return adapter_of(model).accelerate(model)


def adapter_of(model: Any) -> ModuleType:
    name = _adapter_name(model)
    if any(base.__module__ in _ONE_STAGE for base in type(model).__mro__):
        raise InputError(f"{type(model).__name__} is a one-stage detector. {ONE_STAGE_ADVICE}")
    if name is None:
        wrapped = [key for key, part in getattr(model, "_modules", {}).items() if is_supported(part)]
        raise InputError(
            f"{type(model).__name__} is not a Faster or Mask R-CNN of torchvision or detectron2. "
            + (f"Give the model that it wraps, its attribute {wrapped[0]!r}." if wrapped else OWN_NETWORK_ROUTE)
        )
    return import_module(f"rpnkit.frameworks.{name}")


def _adapter_name(model: Any) -> str | None:
    return next((_ADAPTERS[base.__module__] for base in type(model).__mro__ if base.__module__ in _ADAPTERS), None)

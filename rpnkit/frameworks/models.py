"""Finding the adapter for a live model. An adapter is a package here, with `adapt`, `accelerate` and `as_source`."""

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
    return adapter_of(model).adapt(model, proposals_only)


def accelerate(model: nn.Module) -> nn.Module:
    """A new model with the weights, call and outputs of `model`, whose irregular stages are ours in eval mode."""
    return adapter_of(model).accelerate(model)


def adapter_of(model: Any) -> ModuleType:
    name = _adapter_name(model)
    if name is None:
        wrapped = [key for key in ("module", "_orig_mod", "model") if is_supported(getattr(model, key, None))]
        raise InputError(
            f"{type(model).__name__} is not a Faster or Mask R-CNN of torchvision or detectron2. "
            + (f"Give the model that it wraps, its attribute {wrapped[0]!r}." if wrapped else OWN_NETWORK_ROUTE)
        )
    return import_module(f"rpnkit.frameworks.{name}")


def _adapter_name(model: Any) -> str | None:
    return next((_ADAPTERS[base.__module__] for base in type(model).__mro__ if base.__module__ in _ADAPTERS), None)

"""The adapter for torchvision's Faster and Mask R-CNN."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from rpnkit.frameworks.live import view_of
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.frameworks.source import Source, as_assumed
from rpnkit.frameworks.torchvision.accelerated import accelerate
from rpnkit.frameworks.torchvision.adapter import adapt, examine, wire
from rpnkit.frameworks.torchvision.original import Original
from rpnkit.frameworks.torchvision.settings import change_settings, read_settings
from rpnkit.frameworks.torchvision.stock import build_stock

__all__ = ["accelerate", "adapt", "as_source", "stock_source"]


def as_source(model: nn.Module, overrides: Mapping[str, Any], proposals_only: bool) -> Source:
    """A live model holds all its settings, so nothing is assumed."""
    model = view_of(model).eval()
    change_settings(model, overrides)
    detector = wire(model, examine(model, proposals_only)).eval()
    return Source(detector.spec, detector, detector, Original(model, detector.spec))


def stock_source(
    name: str, checkpoint: Checkpoint | None, overrides: Mapping[str, Any], proposals_only: bool
) -> Source:
    model = build_stock(name, checkpoint, overrides)
    settings = {key: value for key, value in read_settings(model).items() if not (proposals_only and "box_" in key)}
    return as_source(model, {}, proposals_only).describe(assumed=as_assumed(settings))

"""A torchvision model as a source."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from rpnkit.frameworks.live.customised import require_same_inference
from rpnkit.frameworks.live.views import view_of
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.frameworks.source import Source, as_assumed
from rpnkit.frameworks.torchvision.adapter import Layout, examine, wire
from rpnkit.frameworks.torchvision.original import TorchvisionOriginal
from rpnkit.frameworks.torchvision.pixel_range import PIXEL_RANGE, with_pixel_range
from rpnkit.frameworks.torchvision.published import recognise, settings_of
from rpnkit.frameworks.torchvision.settings import change_settings, read_settings, require_effect
from rpnkit.frameworks.torchvision.stated import require_as_stated
from rpnkit.frameworks.torchvision.stock import build_stock


def as_source(model: nn.Module, overrides: Mapping[str, Any], proposals_only: bool) -> Source:
    """A live model holds all its settings but the range of its pixels."""
    source, _ = read_model(model, _of_the_model(overrides), proposals_only)
    return with_pixel_range(source, overrides.get(PIXEL_RANGE))


def _of_the_model(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if key != PIXEL_RANGE}


def read_model(model: nn.Module, overrides: Mapping[str, Any], proposals_only: bool) -> tuple[Source, Layout]:
    view = view_of(model)
    view.eval()
    change_settings(view, overrides)
    layout = examine(view, proposals_only)
    require_effect(overrides, layout.switched_off)
    detector = wire(view, layout).eval()
    original = TorchvisionOriginal(model, detector.spec, overrides, layout)
    require_same_inference(original, layout.overrides)
    return Source.of_detector(detector, original), layout


def stock_source(
    name: str, checkpoint: Checkpoint | None, overrides: Mapping[str, Any], proposals_only: bool
) -> Source:
    published, is_certain = recognise(name, checkpoint) if checkpoint else (None, False)
    model = build_stock(name, checkpoint, {**settings_of(name, published), **_of_the_model(overrides)})
    source = as_source(model, {PIXEL_RANGE: overrides.get(PIXEL_RANGE)}, proposals_only)
    if published and is_certain:  # torchvision's defaults are those of its own weights
        names, detections = published.meta["categories"][1:], source.spec.detections
        return source.describe(class_names=names) if detections and detections.num_classes == len(names) else source
    unused = ("box_", "bbox_") if proposals_only else ()
    defaults = {k: v for k, v in read_settings(model).items() if k not in overrides and not k.startswith(unused)}
    if checkpoint:
        require_as_stated(name, checkpoint, defaults)
    return source.describe(assumed=as_assumed(defaults) | source.spec.assumed)

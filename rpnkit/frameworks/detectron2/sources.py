"""A detectron2 model as a source."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from rpnkit.errors import InputError, unknown_name
from rpnkit.frameworks.detectron2.adapter import Layout, examine, input_settings, wire
from rpnkit.frameworks.detectron2.config import build, read_config
from rpnkit.frameworks.detectron2.original import Detectron2Original
from rpnkit.frameworks.live.customised import require_same_inference
from rpnkit.frameworks.live.views import view_of
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.frameworks.source import Source, as_assumed


def as_source(model: nn.Module, overrides: Mapping[str, Any], proposals_only: bool) -> Source:
    """A live model holds all its settings but those of the input."""
    return read_model(model, overrides, proposals_only)[0]


def read_model(model: nn.Module, overrides: Mapping[str, Any], proposals_only: bool) -> tuple[Source, Layout]:
    defaults = input_settings(model)
    if unknown := [key for key in overrides if key not in defaults]:
        raise InputError(
            f"{unknown_name('--set key for a live detectron2 model', unknown[0], defaults)} "
            "Change any other in the function that builds the model."
        )
    view = view_of(model)
    view.eval()
    layout = examine(view, proposals_only, defaults | dict(overrides))
    detector = wire(view, layout).eval()
    known = {*overrides, *(["INPUT.FORMAT"] if getattr(model, "input_format", None) else [])}
    detector.spec = detector.spec.replace(assumed=as_assumed({k: v for k, v in defaults.items() if k not in known}))
    original = Detectron2Original(model, detector.spec, detector.get_submodule("backbone").names)
    require_same_inference(original, layout.overrides)
    return Source.of_detector(detector, original), layout


def config_source(
    path: str,
    config: Mapping[str, Any],
    checkpoint: Checkpoint | None,
    overrides: Mapping[str, Any],
    proposals_only: bool,
) -> Source:
    cfg = read_config(path, config, overrides)
    model = build(path, cfg, checkpoint, overrides)
    inputs = {key: cfg.INPUT[key.removeprefix("INPUT.")] for key in input_settings(model)}
    if checkpoint:
        examine(model, proposals_only, inputs)  # a refusal says more than the keys that would not fit
        checkpoint.load_into(model)
    return as_source(model, inputs, proposals_only)

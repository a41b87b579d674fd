"""The adapter for detectron2's GeneralizedRCNN and ProposalNetwork."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from rpnkit.errors import InputError, unknown_name
from rpnkit.frameworks.detectron2.accelerated import accelerate
from rpnkit.frameworks.detectron2.adapter import adapt, examine, input_settings
from rpnkit.frameworks.detectron2.config import build, read_config
from rpnkit.frameworks.detectron2.original import Original
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.frameworks.source import Source

__all__ = ["accelerate", "adapt", "as_source", "config_source"]


def as_source(model: nn.Module, overrides: Mapping[str, Any], proposals_only: bool) -> Source:
    """A live model holds all its settings but those of the input."""
    known = input_settings(model)
    if unknown := [key for key in overrides if key not in known]:
        raise InputError(
            f"{unknown_name('--set key for a live detectron2 model', unknown[0], known)} "
            "Change any other in the function that builds the model."
        )
    detector = adapt(model, proposals_only, dict(overrides))
    return Source(detector.spec, detector, detector, Original(model, detector.spec))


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

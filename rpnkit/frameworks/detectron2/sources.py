"""A detectron2 model as a source."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from detectron2.modeling import GeneralizedRCNN, ProposalNetwork
from torch import nn

from rpnkit.errors import InputError, unknown_name
from rpnkit.frameworks.detectron2.adapter import Layout, examine, wire
from rpnkit.frameworks.detectron2.config import from_yaml
from rpnkit.frameworks.detectron2.deformable import make_portable
from rpnkit.frameworks.detectron2.inputs import FORMAT, KEYS, default_inputs
from rpnkit.frameworks.detectron2.lazy_config import from_lazy
from rpnkit.frameworks.detectron2.original import Detectron2Original
from rpnkit.frameworks.live.customised import require_same_inference
from rpnkit.frameworks.live.refusals import refuse
from rpnkit.frameworks.live.views import view_of
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.frameworks.source import Source, as_assumed


def as_source(model: nn.Module, overrides: Mapping[str, Any], proposals_only: bool) -> Source:
    """A live model holds all its settings but those of the input."""
    if unknown := [key for key in overrides if key not in KEYS]:
        raise InputError(
            f"{unknown_name('--set key for a live detectron2 model', unknown[0], KEYS)} "
            "Change any other in the function that builds the model."
        )
    return read_model(model, overrides, proposals_only)[0]


def read_model(model: nn.Module, inputs: Mapping[str, Any], proposals_only: bool) -> tuple[Source, Layout]:
    """`inputs` are those of the input settings that are known."""
    defaults, view = default_inputs(model), view_of(model)
    view.eval()
    make_portable(view)
    layout = examine(view, proposals_only, defaults | dict(inputs))
    detector = wire(view, layout).eval()
    known = {*inputs, *([FORMAT] if getattr(model, "input_format", None) else [])}
    detector.spec = detector.spec.replace(assumed=as_assumed({k: v for k, v in defaults.items() if k not in known}))
    backbone: Any = detector.backbone
    original = Detectron2Original(model, detector.spec, backbone.names)
    require_same_inference(original, layout.overrides)
    return Source.of_detector(detector, original), layout


def config_source(
    path: str,
    config: Mapping[str, Any] | None,
    checkpoint: Checkpoint | None,
    overrides: Mapping[str, Any],
    proposals_only: bool,
) -> Source:
    """`config` is None for a LazyConfig."""
    spare: tuple[str, ...] = ()
    if config is None:
        model, inputs = from_lazy(path, checkpoint, overrides, proposals_only)
    else:
        model, inputs, spare = from_yaml(path, config, checkpoint, overrides, proposals_only)
    if not isinstance(model, GeneralizedRCNN | ProposalNetwork):
        refuse(f"the model of {path}, a {type(model).__name__}", "It needs a GeneralizedRCNN.")
    if checkpoint:
        examine(model, proposals_only, default_inputs(model) | inputs)  # a refusal says more than keys that do not fit
        needed = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(spare)}
        replace(checkpoint, tensors=needed).load_into(model)
    return read_model(model, inputs, proposals_only)[0]

"""The user's own network around `rpnkit.export.Proposals`, as a source."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from rpnkit import runtime
from rpnkit.errors import InputError
from rpnkit.frameworks.live import view_of
from rpnkit.frameworks.source import Pixels, Source
from rpnkit.spec import ModelSpec, PreprocessSpec, ProposalSpec, standard_steps


def proposal_spec(model: nn.Module) -> ProposalSpec | None:
    """The spec of the one `Proposals` in `model`, known by its attribute because `export` is a layer above."""
    specs = [spec for part in model.modules() if isinstance(spec := getattr(part, "proposal_spec", None), ProposalSpec)]
    if len(specs) > 1:
        raise InputError(f"{type(model).__name__} holds {len(specs)} Proposals modules, but must hold one.")
    return specs[0] if specs else None


def as_source(model: nn.Module, proposals: ProposalSpec, overrides: Mapping[str, Any]) -> Source:
    if overrides:
        raise InputError(
            f"--set {next(iter(overrides))} does not apply to your own network. Change the spec that its Proposals "
            "is given, or its `preprocess`."
        )
    if getattr(model, "proposal_spec", None) is proposals and not list(model.parameters()):  # a bare Proposals
        return Source(ModelSpec.of_postprocessor(proposals), proposals)
    recipe = getattr(model, "preprocess", None)
    spec = ModelSpec(steps=standard_steps(proposals), preprocess=recipe if isinstance(recipe, PreprocessSpec) else None)
    model = view_of(model).eval()
    return Source(spec, model, None, _Original(model, spec))


class _Original:
    """The network in eager mode. With no framework around it, its `preprocess` is applied by our runtime."""

    def __init__(self, model: nn.Module, spec: ModelSpec) -> None:
        self.model, self.spec = model, spec

    def inputs(self, photo: Pixels) -> dict[str, NDArray]:
        return runtime.preprocess(self.spec, [photo])[0].inputs

    @torch.no_grad()
    def detect(self, photo: Pixels) -> runtime.Detections:
        (batch,) = runtime.preprocess(self.spec, [photo])
        device = next(self.model.parameters(), torch.empty(0)).device
        outputs = self.model(*(torch.tensor(batch.inputs[name], device=device) for name in self.spec.input_names))
        by_name = {name: value.cpu().numpy() for name, value in zip(self.spec.output_names, outputs, strict=True)}
        return runtime.postprocess(self.spec, batch, by_name)[0]

"""The adapter for models of no framework: the user's own network around `Proposals`, or a `Detector`."""

from copy import copy

from torch import nn

from rpnkit.errors import InputError
from rpnkit.frameworks.live.frameworkless import OwnNetwork, PlainSteps, proposals_modules
from rpnkit.frameworks.live.views import view_of
from rpnkit.frameworks.source import Source
from rpnkit.reference import Detector
from rpnkit.spec import ModelSpec, PreprocessSpec, standard_steps


def network_source(model: nn.Module) -> Source | None:
    """None unless `model` holds a `Proposals`."""
    found = proposals_modules(model)
    if not found:
        return None
    if len(found) > 1:
        raise InputError(f"{type(model).__name__} holds {len(found)} Proposals modules. It must hold exactly one.")
    proposals = found[0].proposal_spec
    if found[0] is model and not list(model.parameters()):
        return Source.of_postprocessor(proposals)
    recipe = getattr(model, "preprocess", None)
    spec = ModelSpec(steps=standard_steps(proposals), preprocess=recipe if isinstance(recipe, PreprocessSpec) else None)
    view = view_of(model)
    view.eval()
    return Source(spec, view, None, OwnNetwork(model, spec))


def detector_source(detector: Detector, proposals_only: bool) -> Source:
    view = view_of(detector).eval()
    if proposals_only:
        view.spec = view.spec.without_second_stage()
    original = copy(vars(detector).get("original")) or PlainSteps(view, view.spec)
    original.spec = view.spec
    return Source.of_detector(view, original)

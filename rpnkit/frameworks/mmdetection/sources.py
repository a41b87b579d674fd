"""An mmdetection model as a source."""

from collections.abc import Mapping
from typing import Any

from mmdet.models.detectors import RPN

from rpnkit.errors import InputError, unknown_name
from rpnkit.frameworks.live.customised import require_same_inference
from rpnkit.frameworks.live.views import view_of
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.frameworks.mmdetection.architectures import require_two_stage
from rpnkit.frameworks.mmdetection.classes import class_names, dataset_meta
from rpnkit.frameworks.mmdetection.config import adopt_class_count, build, read_config
from rpnkit.frameworks.mmdetection.networks import read_networks
from rpnkit.frameworks.mmdetection.original import MmdetectionOriginal
from rpnkit.frameworks.mmdetection.pipeline import DEFAULT_SCALE, USUAL_PIPELINE, Pipeline, dataset_of
from rpnkit.frameworks.mmdetection.replaced import overrides_in
from rpnkit.frameworks.mmdetection.specs import read_steps
from rpnkit.frameworks.source import Source, as_assumed
from rpnkit.reference import Detector
from rpnkit.spec import ModelSpec

_SCALE = "scale"


def as_source(model: Any, overrides: Mapping[str, Any], proposals_only: bool) -> Source:
    """A live model holds all its settings but the test pipeline, which `init_detector` leaves in its `cfg`."""
    if unknown := [key for key in overrides if key != _SCALE]:
        raise InputError(
            f"{unknown_name('--set key for a live mmdetection model', unknown[0], [_SCALE])} "
            "Change any other in the function that builds the model."
        )
    require_two_stage(type(model), proposals_only)
    proposals_only = proposals_only or isinstance(model, RPN)
    view = view_of(model)
    view.eval()
    changed_methods = overrides_in(view, proposals_only)
    configured = dataset_of(getattr(model, "cfg", None) or {}).get("pipeline")
    pipeline = Pipeline(configured or USUAL_PIPELINE, overrides.get(_SCALE))
    spec = ModelSpec(
        steps=read_steps(view, proposals_only),
        preprocess=pipeline.recipe(view.data_preprocessor, view.backbone),
        assumed={} if configured or overrides else as_assumed({_SCALE: DEFAULT_SCALE}),
    )
    if spec.detections:
        spec = spec.replace(class_names=class_names(model, spec.detections.num_classes))
    detector = Detector(spec, read_networks(view, proposals_only)).eval()
    original = MmdetectionOriginal(model, spec, pipeline)
    require_same_inference(original, changed_methods)
    return Source.of_detector(detector, original)


def config_source(
    path: str, config: None, checkpoint: Checkpoint | None, overrides: Mapping[str, Any], proposals_only: bool
) -> Source:
    in_config = {key: value for key, value in overrides.items() if key != _SCALE}
    settings = read_config(path, in_config)
    if checkpoint and not any(key.endswith(".num_classes") for key in in_config):
        adopt_class_count(settings, checkpoint)
    model: Any = build(path, settings, proposals_only)
    if checkpoint:
        overrides_in(model, proposals_only or isinstance(model, RPN))  # a refusal says more than keys that do not fit
        checkpoint.load_into(model)
        model.dataset_meta = dataset_meta(checkpoint.beside)
    return as_source(model, {key: overrides[key] for key in overrides.keys() - in_config}, proposals_only)

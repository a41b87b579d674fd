"""detectron2's three kinds of ROI heads, read into the second stage's specs and networks."""

from typing import Any

from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import CascadeROIHeads, FastRCNNOutputLayers, Res5ROIHeads
from torch import Tensor, nn

from rpnkit.frameworks.live.refusals import refuse, require_scale_limit, square_side
from rpnkit.spec import DetectionSpec, RefineSpec, RoiAlignSpec, ScoreSpec
from rpnkit.spec.steps import numbered

DIALECT = "detectron2"


class Layers(nn.Module):
    """A mask or keypoint head without the part of its `forward` that handles Instances."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head = head

    def forward(self, pooled: Tensor) -> Tensor:
        return self.head.layers(pooled)


class SpatialMean(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean(dim=[2, 3])


def branches_of(heads: Any) -> list[str]:
    """What `heads` predict inside each final box."""
    return [name for name in ("mask", "keypoint") if getattr(heads, f"{name}_on", False)]


def poolers_of(heads: Any) -> dict[str, tuple[str, list[str]]]:
    """For the boxes and for each branch: the attribute that holds its pooler, and the maps that it pools."""
    parts = ["box", *branches_of(heads)]
    if isinstance(heads, Res5ROIHeads):
        return dict.fromkeys(parts, ("pooler", heads.in_features))
    return {part: (f"{part}_pooler", getattr(heads, f"{part}_in_features")) for part in parts}


def predictors_of(heads: Any) -> dict[str, Any]:
    """The box predictor of each stage, by its path from `heads`."""
    if isinstance(heads, CascadeROIHeads):
        return {f"box_predictor.{stage}": heads.box_predictor[stage] for stage in range(heads.num_cascade_stages)}
    return {"box_predictor": heads.box_predictor}


def networks_of(heads: Any) -> dict[str, nn.Module]:
    predictors = predictors_of(heads).values()
    if isinstance(heads, Res5ROIHeads):  # one ResNet stage serves both heads
        trunks, shared = [nn.Sequential(heads.res5, SpatialMean())], [heads.res5]
    else:
        trunks, shared = heads.box_head if isinstance(heads, CascadeROIHeads) else [heads.box_head], []
    networks: dict[str, nn.Module] = {
        numbered("box_head", stage): nn.Sequential(trunks[stage], predictor)
        for stage, predictor in enumerate(predictors)
    }
    for name in branches_of(heads):
        networks[f"{name}_head"] = nn.Sequential(*shared, Layers(getattr(heads, f"{name}_head")))
    return networks


def specs_of(heads: Any, names: list[str]) -> dict[str, Any]:
    """The second stage's arguments to `standard_steps`. `names` are those of the maps that the backbone gives."""
    specs: dict[str, Any] = {
        f"{part}_pooling": _pooling(f"roi_heads.{attribute}", getattr(heads, attribute), features, names)
        for part, (attribute, features) in poolers_of(heads).items()
    }
    *earlier, last = codings = [_coding(path, predictor) for path, predictor in predictors_of(heads).items()]
    predictors = list(predictors_of(heads).values())
    if not all(coding["class_agnostic_boxes"] or coding["num_classes"] == 1 for coding in earlier):
        refuse("a cascade whose earlier stages give a box for each class", "detectron2 cannot run that either.")
    activations = {"sigmoid" if getattr(one, "use_sigmoid_ce", False) else "softmax" for one in predictors}
    if len(activations) > 1:
        refuse("a cascade of sigmoid and softmax scores", "Give every stage the same use_sigmoid_ce.")
    if len(codings) > 1 or activations != {"softmax"}:
        specs["scoring"] = ScoreSpec.from_dict({"activation": activations.pop(), "average": "probabilities"})
    specs["refinements"] = [RefineSpec.from_dict(coding) for coding in earlier]
    return specs | {"detections": _detections(predictors[-1], last)}


def _pooling(name: str, pooler: ROIPooler, features: list[str], names: list[str]) -> RoiAlignSpec:
    first = pooler.level_poolers[0]
    return RoiAlignSpec.from_dict(
        {
            "dialect": DIALECT,
            "features": [names.index(feature) for feature in features],
            "strides": [round(1 / level.spatial_scale) for level in pooler.level_poolers],
            "output_size": square_side(name, pooler.output_size),
            "sampling_ratio": max(first.sampling_ratio, 0),
            "aligned": first.aligned,
            "canonical_size": pooler.canonical_box_size,
            "canonical_level": pooler.canonical_level,
        }
    )


def _coding(path: str, predictor: FastRCNNOutputLayers) -> dict[str, Any]:
    coder = predictor.box2box_transform
    require_scale_limit(f"roi_heads.{path}.box2box_transform.scale_clamp", coder.scale_clamp)
    return {
        "dialect": DIALECT,
        "num_classes": predictor.num_classes,
        "box_weights": list(coder.weights),
        "class_agnostic_boxes": predictor.num_classes > 1 and predictor.bbox_pred.out_features == 4,
    }


def _detections(predictor: FastRCNNOutputLayers, coding: dict[str, Any]) -> DetectionSpec:
    if predictor.test_topk_per_image < 0:
        refuse("an unlimited number of detections", "Outputs have a fixed size: set TEST.DETECTIONS_PER_IMAGE.")
    return DetectionSpec.from_dict(
        {
            **coding,
            "score_thresh": predictor.test_score_thresh,
            "nms_thresh": predictor.test_nms_thresh,
            "max_detections": predictor.test_topk_per_image,
        }
    )

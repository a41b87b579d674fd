"""Refusing detectron2's other kinds of model by their right names."""

from collections.abc import Iterable
from typing import NamedTuple

from rpnkit.frameworks.live.refusals import PROPOSALS_ROUTE, refuse
from rpnkit.frameworks.models import ONE_STAGE_ADVICE


class _Kind(NamedTuple):
    title: str
    advice: str = PROPOSALS_ROUTE  # which holds exactly if the model has an ordinary RPN
    yaml_route: str = ""


_ONE_STAGE = _Kind("a one-stage detector", ONE_STAGE_ADVICE)
_QUERIES = _Kind("a query-based model", ONE_STAGE_ADVICE)
_NO_BOXES = _Kind("a segmentation model with no boxes", ONE_STAGE_ADVICE)
_ROTATED = _Kind("a model of rotated boxes", "Its boxes are upright. Use detectron2's own export.")
_POINT_REND = _Kind("a PointRend mask head", yaml_route="--set MODEL.MASK_ON=false gives its boxes alone.")
_TRIDENT = _Kind("a TridentNet, which merges the boxes of several branches", "Use detectron2's own export.")
_KINDS = {
    **dict.fromkeys(("RetinaNet", "FCOS", "TensorMask"), _ONE_STAGE),
    **dict.fromkeys(("Detr", "SparseRCNN", "MaskFormer"), _QUERIES),
    **dict.fromkeys(("SemanticSegmentor", "PanopticDeepLab"), _NO_BOXES),
    **dict.fromkeys(("RRPN", "RROIHeads", "RotatedAnchorGenerator"), _ROTATED),
    **dict.fromkeys(("PointRendMaskHead", "ImplicitPointRendMaskHead", "ImplicitPointRendPointSupHead"), _POINT_REND),
    **dict.fromkeys(("TridentRPN", "TridentRes5ROIHeads", "TridentStandardROIHeads"), _TRIDENT),
    "PointRendROIHeads": _Kind("a PointRend model"),
    "DensePoseROIHeads": _Kind("a DensePose model"),
    "PanopticFPN": _Kind(
        "a panoptic model", yaml_route="--set MODEL.META_ARCHITECTURE=GeneralizedRCNN gives its instances alone."
    ),
    "PrecomputedProposals": _Kind("a Fast R-CNN, whose proposals come from a file", "Give a model that has an RPN."),
}


def refuse_other_kinds(parts: Iterable[str], proposals_only: bool, from_yaml: bool = False) -> None:
    """`parts` are the class names of a model and of its parts."""
    for name in parts:
        kind = _KINDS.get(name)
        if kind and not (proposals_only and kind.advice == PROPOSALS_ROUTE):
            refuse(f"{name}, {kind.title}", f"{kind.yaml_route if from_yaml else ''} {kind.advice}".strip())

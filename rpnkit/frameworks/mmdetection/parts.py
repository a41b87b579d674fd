"""Where a detector keeps its parts, whichever of mmdetection's layouts it has."""

from typing import Any

from mmdet.models.detectors import RPN
from torch import nn


def rpn_name(model: Any) -> str:
    """The detector that only proposes calls its RPN head `bbox_head`."""
    return "bbox_head" if isinstance(model, RPN) else "rpn_head"


def stages(model: Any, name: str) -> dict[str, Any]:
    """The RoI head's part `name` by its path: one module, a cascade's one for each stage, or none."""
    part = getattr(model.roi_head, name, None)
    if isinstance(part, nn.ModuleList):
        return {f"roi_head.{name}.{index}": stage for index, stage in enumerate(part)}
    return {} if part is None else {f"roi_head.{name}": part}


def extractors(model: Any) -> dict[str, Any]:
    return stages(model, "bbox_roi_extractor") | stages(model, "mask_roi_extractor")

"""A live detectron2 GeneralizedRCNN or ProposalNetwork, read into specs and plain networks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from detectron2.modeling import ProposalNetwork
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.proposal_generator import RPN
from torch import Tensor, nn

from rpnkit.frameworks.detectron2.heads import DIALECT, networks_of, poolers_of, specs_of
from rpnkit.frameworks.detectron2.inputs import recipe_of
from rpnkit.frameworks.detectron2.other_kinds import refuse_other_kinds
from rpnkit.frameworks.detectron2.replaced import overrides_in
from rpnkit.frameworks.live.customised import Override
from rpnkit.frameworks.live.refusals import refuse, require_scale_limit
from rpnkit.reference import Detector
from rpnkit.spec import ModelSpec, PreprocessSpec, ProposalSpec, standard_steps


@dataclass(frozen=True)
class Layout:
    """What is read from the model's tensors, and so only once."""

    anchor_sizes: list[list[float]]
    aspect_ratios: list[list[float]]
    preprocess: PreprocessSpec
    proposals_only: bool
    overrides: list[Override]


class Features(nn.Module):
    """A detectron2 backbone, giving a list."""

    def __init__(self, network: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.network(images)
        return [features[name] for name in self.names]


class RpnHead(nn.Module):
    def __init__(self, network: nn.Module, features: list[int]) -> None:
        super().__init__()
        self.network, self.features = network, features

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return self.network([features[i] for i in self.features])


def examine(model: Any, proposals_only: bool, inputs: dict[str, Any]) -> Layout:
    """Refuse what our stages would not reproduce, and read the anchors and the pre-processing."""
    proposals_only = proposals_only or isinstance(model, ProposalNetwork)
    refuse_other_kinds((kind.__name__ for part in model.modules() for kind in type(part).__mro__), proposals_only)
    overrides = overrides_in(model, proposals_only)
    scale_limit = model.proposal_generator.box2box_transform.scale_clamp
    require_scale_limit("proposal_generator.box2box_transform.scale_clamp", scale_limit)
    generator = model.proposal_generator.anchor_generator
    levels = [_sizes_and_ratios(generator, cell) for cell in generator.cell_anchors]
    sizes, ratios = (list(part) for part in zip(*levels, strict=True))
    return Layout(sizes, ratios, recipe_of(model, inputs), proposals_only, overrides)


def wire(model: Any, layout: Layout) -> Detector:
    """A Detector around the very modules of `model`, with its present settings."""
    rpn, heads = model.proposal_generator, None if layout.proposals_only else model.roi_heads
    used = {*rpn.in_features}
    if heads is not None:
        used |= {name for _, features in poolers_of(heads).values() for name in features}
    shapes = model.backbone.output_shape()
    names = sorted((name for name in shapes if name in used), key=lambda name: shapes[name].stride)
    networks: dict[str, nn.Module] = {
        "backbone": Features(model.backbone, names),
        "rpn_head": RpnHead(rpn.rpn_head, [names.index(name) for name in rpn.in_features]),
    }
    specs: dict[str, Any] = {}
    if heads is not None:
        specs = specs_of(heads, names)
        networks |= networks_of(heads)
    steps = standard_steps(_proposals(rpn, layout), **specs)
    return Detector(ModelSpec(steps=steps, preprocess=layout.preprocess), networks)


def _sizes_and_ratios(generator: DefaultAnchorGenerator, cell: Tensor) -> tuple[list[float], list[float]]:
    """The generator keeps only its float32 anchors. Find the shortest decimals that give those back."""
    corners = cell.double().cpu().numpy()
    widths, heights = (corners[:, 2:] - corners[:, :2]).T
    sizes, ratios = np.sqrt(widths * heights), heights / widths
    per_size = len(list(takewhile(lambda size: math.isclose(size, sizes[0], rel_tol=1e-5), sizes)))

    def rounded(digits: int) -> tuple[list[float], list[float]]:
        first, second = ([float(f"{v:.{digits}g}") for v in part] for part in (sizes[::per_size], ratios[:per_size]))
        return first, second

    def error(digits: int) -> float:
        anchors = DefaultAnchorGenerator.generate_cell_anchors(generator, *rounded(digits)).numpy()
        return float(np.abs(anchors - corners).max()) if anchors.shape == corners.shape else math.inf

    best = min(range(1, 11), key=error)
    if not error(best) < 1e-3:
        refuse("anchors that are not every size at every aspect ratio", "They must be float32, and as generated.")
    return rounded(best)


def _proposals(rpn: RPN, layout: Layout) -> ProposalSpec:
    ratios = layout.aspect_ratios
    return ProposalSpec.from_dict(
        {
            "dialect": DIALECT,
            "strides": list(rpn.anchor_generator.strides),
            "anchor_sizes": layout.anchor_sizes,
            "aspect_ratios": ratios[0] if all(level == ratios[0] for level in ratios) else ratios,
            "anchor_offset": rpn.anchor_generator.offset,
            "pre_nms_top_n": rpn.pre_nms_topk[False],
            "post_nms_top_n": rpn.post_nms_topk[False],
            "fpn_post_nms_top_n": rpn.post_nms_topk[False],
            "nms_thresh": rpn.nms_thresh,
            "min_size": rpn.min_box_size,
            "box_weights": list(rpn.box2box_transform.weights),
        }
    )

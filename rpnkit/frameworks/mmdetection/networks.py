"""The plain networks between the stages of an mmdetection model."""

from typing import Any

from torch import Tensor, nn

from rpnkit.frameworks.mmdetection.layers import make_traceable
from rpnkit.frameworks.mmdetection.parts import rpn_name, stages
from rpnkit.spec.steps import numbered


class Features(nn.Module):
    """A backbone and its neck, if it has one, giving a list."""

    def __init__(self, backbone: nn.Module, neck: nn.Module | None) -> None:
        super().__init__()
        self.backbone, self.neck = backbone, nn.Identity() if neck is None else neck

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.neck(self.backbone(images)))


def read_networks(view: Any, proposals_only: bool) -> dict[str, nn.Module]:
    """By the name of its step. This changes `view`, which must not be the user's own model."""
    networks = {
        "backbone": Features(view.backbone, getattr(view, "neck", None)),
        "rpn_head": getattr(view, rpn_name(view)),
    }
    if not proposals_only:
        # C4 runs the backbone's last stage before each head. A cascade has no such stage.
        shared = list(stages(view, "shared_head").values())
        for step, part in (("box_head", "bbox_head"), ("mask_head", "mask_head")):
            for index, head in enumerate(stages(view, part).values()):
                networks[numbered(step, index)] = nn.Sequential(*shared, head) if shared else head
    for name, network in networks.items():
        make_traceable(network, first_stage=name in ("backbone", "rpn_head"))
    return networks

"""torchvision's own proposal stage, as a peer to time and compare with."""

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork

from support.cases import Case


class TorchvisionProposals(nn.Module):
    """torchvision's RPN with the settings and image sizes of `case`, on (objectness..., deltas...)."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        spec, self.levels = case.spec, case.spec.levels
        before, after = ({"testing": count} for count in (spec.pre_nms_top_n, spec.output_size))
        anchors = AnchorGenerator(spec.anchor_sizes, spec.ratios_per_level)
        self.rpn = RegionProposalNetwork(anchors, None, 0.7, 0.3, 256, 0.5, before, after, spec.nms_thresh)
        sizes = [(height, width) for height, width in case.image_sizes.tolist()]
        self.images = ImageList(torch.zeros(()).expand(len(sizes), 3, *sizes[0]), sizes)
        self.eval()

    def forward(self, *heads: Tensor) -> list[Tensor]:
        self.rpn.head = lambda _: (heads[: self.levels], heads[self.levels :])
        return self.rpn(self.images, dict(enumerate(heads[: self.levels])))[0]

"""Seeded weights with spread scores for a detectron2 model. `seeded` says why."""

import torch

from rpnkit.frameworks.detectron2.deformable import make_portable
from rpnkit.frameworks.live.views import view_of
from support import seeded

_DEVIATIONS = {"anchor_deltas": 0.06, "bbox_pred": 0.3, "cls_score": 2.0, "mask_head.predictor": 2.0, "conv3": 0.3}


def spread(model, picture):
    """`picture` is [H, W, C] at the size that the network is given."""
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("conv2_offset.weight"):  # these start at zero, where a deformable convolution is a plain one
            weight.data.normal_(generator=random)
    view = view_of(model)
    make_portable(view)

    def call(pixels):
        view([{"image": torch.from_numpy(pixels).permute(2, 0, 1).float()}])

    seeded.spread(view, picture, call, _DEVIATIONS)
    return model

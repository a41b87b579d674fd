"""Sources for `--reference`: a user's own network around `Proposals`, and wrong twins of it."""

import torch
from torch import nn

from rpnkit.export import Proposals
from support.cases import small_spec
from tests.runtime.specs import detector_spec


class Network(nn.Module):
    def __init__(self, seed=0, **changes):
        super().__init__()
        torch.manual_seed(seed)
        self.preprocess, self.proposals = detector_spec().preprocess, Proposals(small_spec(**changes))
        self.levels = nn.ModuleList(nn.Conv2d(3, 15, stride, stride) for stride in small_spec().strides)

    def forward(self, images, image_sizes):
        heads = [level(images) for level in self.levels]
        return self.proposals([t[:, :3] for t in heads], [t[:, 3:] for t in heads], image_sizes=image_sizes)


def right():
    return Network()


def other_weights():
    return Network(seed=1)


def other_threshold():
    return Network(nms_thresh=0.3)

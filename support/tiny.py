"""torchvision detectors that need no data and run in milliseconds, and torchvision's own results."""

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

from support.comparing import found


def backbone():
    """One feature map, of stride 16, given as a bare tensor."""
    network = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 4, 4))
    network.out_channels = 8
    return network


def tiny(masks=False, make_backbone=backbone, seed=0, **options):
    """As in torchvision's tutorial on other backbones, with 15 anchors a cell and 3 classes."""
    torch.manual_seed(seed)
    options = {
        "min_size": 96,
        "max_size": 160,
        "rpn_anchor_generator": AnchorGenerator(((16, 24, 32, 48, 64),), ((0.5, 1.0, 2.0),)),
        "rpn_post_nms_top_n_test": 40,
        "box_roi_pool": MultiScaleRoIAlign(["0"], 3, 2),
        "box_head": TwoMLPHead(72, 16),
        "box_predictor": FastRCNNPredictor(16, 4),
        "box_detections_per_img": 12,
    } | options
    if masks:
        options |= {"mask_roi_pool": MultiScaleRoIAlign(["0"], 5, 2), "mask_head": MaskRCNNHeads(8, (4,), 1)}
        options["mask_predictor"] = MaskRCNNPredictor(4, 4, 4)
    return spread_scores((MaskRCNN if masks else FasterRCNN)(make_backbone(), **options).eval())


def spread_scores(model):
    """Untrained scores are all but tied, and so their order would hang on rounding."""
    for layer in (model.rpn.head.cls_logits, model.roi_heads.box_predictor.cls_score):
        nn.init.normal_(layer.weight, std=8 / layer.weight.shape[1] ** 0.5)
    return model


def noise(height=70, width=101, seed=0):
    return torch.randint(256, (height, width, 3), generator=torch.Generator().manual_seed(seed)).byte().numpy()


def as_image(photo):
    return torch.from_numpy(photo).permute(2, 0, 1).contiguous() / 255


def from_torchvision(result):
    masks = result["masks"][:, 0] > 0.5 if "masks" in result else None
    return found(result["boxes"].float(), result["scores"].float(), result["labels"], masks)


@torch.no_grad()
def predict(model, photos):
    """Each photo alone."""
    return [from_torchvision(model([as_image(photo)])[0]) for photo in photos]

"""torchvision's ResNet-50 detectors at their real size, with seeded weights.

The networks' time does not depend on their weights. The stages' does, so the scores and boxes are made to spread.
"""

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from scripts.benchmark.inputs import photo
from support.seeded import spread

SIZE = (800, 1333)
_CLASSES = 91


def faster_rcnn() -> nn.Module:
    """Finds 100 objects in any photo."""
    return _build(FasterRCNN, 100)


def mask_rcnn() -> nn.Module:
    """Finds 30 objects in any photo."""
    return _build(MaskRCNN, 30)


def _build(detector: type[FasterRCNN], objects: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=5)
        model = detector(backbone, _CLASSES, min_size=320, box_detections_per_img=objects)
    spread(model, photo(0))  # on a small picture, which is quicker
    model.transform.min_size = SIZE[:1]
    return model

"""Small torchvision detectors of the kinds that people report trouble with. Each function is a SOURCE."""

import torch
from torch import nn
from torchvision.models import SwinTransformer
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.ops import DeformConv2d, MultiScaleRoIAlign, Permute

WIDTH = 16


def stem(channels=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(channels, WIDTH, 5, 4, 2), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 5, 4, 2), nn.ReLU())


def detector(backbone, **options):
    """One feature map and seeded weights, scaled so that scores do not tie."""
    torch.manual_seed(1)
    backbone.out_channels = WIDTH
    defaults = {
        "min_size": 256,
        "max_size": 448,
        "rpn_post_nms_top_n_test": 100,
        "rpn_anchor_generator": AnchorGenerator(((32, 64, 128),), ((0.5, 1.0, 2.0),)),
        "box_roi_pool": MultiScaleRoIAlign(["0"], 7, 2),
        "box_head": TwoMLPHead(WIDTH * 49, 32),
        "box_predictor": FastRCNNPredictor(32, 4),
    }
    model = FasterRCNN(backbone, **defaults | options)
    with torch.no_grad():
        for weight in model.rpn.head.parameters():
            weight *= 10
        model.roi_heads.box_predictor.cls_score.weight *= 20
    return model.eval()


class _Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.maps = stem(), {}
        self.body[2].register_forward_hook(lambda module, inputs, output: self.maps.update({"0": output}))

    def forward(self, images):
        self.body(images)
        return dict(self.maps)


def hooked():
    """The backbone collects its map with a forward hook, and the model has run once."""
    model = detector(_Hooked())
    with torch.no_grad():
        model([torch.rand(3, 300, 400)])
    return model


def patched_class():
    """A step replaced on the class itself, as people add soft-NMS or a filter. Call it in a process of its own."""
    stock = RoIHeads.postprocess_detections

    def only_first_class(self, *arguments):
        parts = stock(self, *arguments)
        return tuple([rows[labels == 1] for rows, labels in zip(part, parts[2], strict=True)] for part in parts)

    RoIHeads.postprocess_detections = only_first_class
    return detector(stem())


class _PaddedWindows(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = stem()

    def forward(self, images):
        maps = self.body(images)
        height, width = maps.shape[2:]
        maps = nn.functional.pad(maps, (0, -width % 7, 0, -height % 7))
        rows, columns = (int(side / 7) for side in maps.shape[2:])
        windows = maps.reshape(-1, WIDTH, rows, 7, columns, 7)
        return (windows - windows.mean((3, 5), keepdim=True)).reshape(maps.shape)[..., :height, :width]


def padded_windows():
    """Windows counted with Python numbers, as in many copies of Swin. Tracing can fix the count at the example's."""
    return detector(_PaddedWindows())


def swin():
    """torchvision's Swin, which turns its shift off on a small map: try a 40x640 photo."""
    torch.manual_seed(0)
    features = SwinTransformer([8, 8], WIDTH // 2, [2, 1], [1, 2], [7, 7]).features
    return detector(nn.Sequential(features, Permute([0, 3, 1, 2])))


class _Vit(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.patches, self.positions = nn.Conv2d(3, WIDTH, 16, 16), nn.Parameter(torch.randn(1, 196, WIDTH) / 10)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.block(tokens).transpose(1, 2).reshape(-1, WIDTH, 14, 14)


def fixed_size_vit():
    return detector(_Vit(), fixed_size=(224, 224))


class _Deformable(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets, self.conv = nn.Conv2d(WIDTH, 18, 3, padding=1), DeformConv2d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, maps):
        return self.conv(maps, self.offsets(maps))


def deformable():
    return detector(nn.Sequential(stem(), _Deformable()))


def one_value_mean():
    """RGB, with a mean and std that torchvision broadcasts."""
    return detector(stem(), image_mean=[0], image_std=[1])


def grey():
    return detector(stem(1), image_mean=[0.5], image_std=[0.25])


def four_channels():
    return detector(stem(4), image_mean=[0.5] * 4, image_std=[0.25] * 4)

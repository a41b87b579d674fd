"""Narrow torchvision detectors with seeded weights, and pictures for them. They need no test data.

Stock initialisation gives tied scores and no detections, which proves nothing. So each layer is scaled until its
output on one picture has a set mean and deviation: scores then spread, and boxes stay on the image.
This file imports nothing of the project, so that `FILE.py:function` can name it from anywhere.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

CLASSES = ("person", "vehicle", "animal", "other")
SIZES = ((240, 320), (320, 240), (210, 280), (150, 400), (256, 256), (333, 250))  # the first and third pad alike
_WIDTH = 16
_DEVIATIONS = {"rpn.head.bbox_pred": 0.06, "box_predictor.bbox_pred": 0.3, "cls_score": 2.0, "mask_fcn_logits": 2.0}


def photo(height=240, width=320, seed=0):
    """An RGB uint8 picture of coloured shapes, with grain so that no two cells score alike."""
    random = np.random.default_rng(seed)
    picture = Image.fromarray(random.integers(256, size=(4, 5, 3), dtype=np.uint8)).resize((width, height))
    draw = ImageDraw.Draw(picture)
    for number in range(14):
        corner, sides = random.random(2) * (width, height), (0.05 + 0.4 * random.random(2)) * (width, height)
        shape = draw.ellipse if number % 2 else draw.rectangle
        shape([*(corner - sides / 2), *(corner + sides / 2)], fill=tuple(random.integers(256, size=3).tolist()))
    pixels = np.asarray(picture.filter(ImageFilter.SMOOTH)) + random.normal(0, 4, (height, width, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def photos(count=4):
    return [photo(*SIZES[seed % len(SIZES)], seed=seed) for seed in range(count)]


def write_photos(folder, count=4):
    """`photos(count)` as 1.png, 2.png and so on. Returns their paths."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder, f"{number + 1}.png") for number in range(count)]
    for path, pixels in zip(paths, photos(count), strict=True):
        Image.fromarray(pixels).save(path)
    return paths


def faster_rcnn(seed=0, **options):
    """In eval mode; `options` go to torchvision's constructor."""
    return _build(False, seed, options)


def mask_rcnn(seed=0, **options):
    return _build(True, seed, options)


def spread(model, picture=None, call=None, deviations=_DEVIATIONS):
    """Scale each layer of `model`, in the order that they run on `picture`, so that its scores spread.

    Another framework gives its own `call` on a picture, and the `deviations` of its layers by how their names end.
    """
    scaled = set()

    def scale(layer, inputs):
        if layer in scaled:  # the RPN head runs once for each level
            return
        scaled.add(layer)
        wanted = next((value for end, value in deviations.items() if names[layer].endswith(end)), 1.0)
        outputs = layer.forward(*inputs).movedim(-1 if isinstance(layer, nn.Linear) else 1, 0).flatten(1)
        # Rounded, so that another CPU's arithmetic gives the same weights.
        factor = 2 ** ((wanted / outputs.std()).log2() * 4).round().div(4)
        layer.weight *= factor
        # Centring a lone position, as after global pooling, would leave only rounding for the next layer to magnify.
        if layer.bias is not None and outputs.shape[1] > 1:
            layer.bias.copy_((layer.bias - outputs.mean(1)) * factor * 16).round_().div_(16)

    layers = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, layers)}
    hooks = [layer.register_forward_pre_hook(scale) for layer in names]
    model.eval()
    call = call or (lambda pixels: model([torch.from_numpy(pixels).permute(2, 0, 1) / 255]))
    with torch.no_grad():
        call(photo() if picture is None else picture)
    for hook in hooks:
        hook.remove()
    return model


def _build(masks, seed, options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        stages = [nn.Sequential(nn.Conv2d(3 if i == 0 else _WIDTH, _WIDTH, 3, 2, 1), nn.ReLU()) for i in range(5)]
        returned = {str(level + 1): str(level) for level in range(4)}
        levels = list(returned.values())
        options = {
            "min_size": 192,
            "max_size": 320,
            "rpn_anchor_generator": AnchorGenerator(((16,), (32,), (64,), (128,), (256,)), ((0.5, 1.0, 2.0),) * 5),
            "rpn_pre_nms_top_n_test": 300,
            "rpn_post_nms_top_n_test": 300,
            "box_roi_pool": MultiScaleRoIAlign(levels, 7, 2, canonical_scale=96),
            "box_head": TwoMLPHead(_WIDTH * 7 * 7, 32),
            "box_predictor": FastRCNNPredictor(32, len(CLASSES) + 1),
            "box_detections_per_img": 40,
        } | options
        if masks:
            options = {
                "mask_roi_pool": MultiScaleRoIAlign(levels, 14, 2, canonical_scale=96),
                "mask_head": MaskRCNNHeads(_WIDTH, (8,), 1),
                "mask_predictor": MaskRCNNPredictor(8, 8, len(CLASSES) + 1),
            } | options
        backbone = BackboneWithFPN(nn.Sequential(*stages), returned, [_WIDTH] * 4, _WIDTH)
        return spread((MaskRCNN if masks else FasterRCNN)(backbone, **options))

"""Narrow transformer backbones for detectron2, whose release 0.6 has none."""

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import nn
from torchvision.models import SwinTransformer
from torchvision.models.vision_transformer import EncoderBlock


class Swin(Backbone):
    """Four stages under ResNet's names, for an FPN."""

    def __init__(self):
        super().__init__()
        self.layers = SwinTransformer([4, 4], 8, [1, 2, 1, 1], [1, 2, 2, 2], [4, 4], mlp_ratio=1).features

    def forward(self, images):
        maps, features = images, {}
        for stage in range(4):
            maps = self.layers[2 * stage + 1](self.layers[2 * stage](maps))
            features[f"res{stage + 2}"] = maps.permute(0, 3, 1, 2)
        return features

    def output_shape(self):
        return {f"res{stage + 2}": ShapeSpec(channels=8 << stage, stride=4 << stage) for stage in range(4)}


class FixedSizeViT(Backbone):
    """As ViTDet: a position for each patch of one square, and a pyramid made from the last map alone."""

    def __init__(self, side, width=16):
        super().__init__()
        self.side, self.width = side, width
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.positions = nn.Parameter(torch.randn((side // 16) ** 2, width))
        self.block = EncoderBlock(2, width, 2 * width, 0, 0)
        finer = [nn.ConvTranspose2d(width, width, factor, factor) for factor in (4, 2)]
        self.pyramid = nn.ModuleList([*finer, nn.Identity(), nn.MaxPool2d(2), nn.MaxPool2d(4)])

    @property
    def size_divisibility(self):
        return self.side

    def forward(self, images):
        tokens = self.block(self.patches(images).flatten(2).transpose(1, 2) + self.positions)
        maps = tokens.transpose(1, 2).unflatten(2, (self.side // 16, self.side // 16))
        return {f"p{level + 2}": resize(maps) for level, resize in enumerate(self.pyramid)}

    def output_shape(self):
        return {f"p{level + 2}": ShapeSpec(channels=self.width, stride=4 << level) for level in range(5)}

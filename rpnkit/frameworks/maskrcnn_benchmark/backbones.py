"""ResNet and ResNeXt, with or without a feature pyramid."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import interpolate

from rpnkit.frameworks.maskrcnn_benchmark.config import CHANNELS
from rpnkit.frameworks.maskrcnn_benchmark.layers import Layers

_BLOCKS = {"50": (3, 4, 6, 3), "101": (3, 4, 23, 3), "152": (3, 8, 36, 3)}  # in each stage, by depth
_BODIES = ("R-50-C4", "R-50-C5", "R-50-FPN", "R-101-C4", "R-101-C5", "R-101-FPN", "R-152-FPN")
_COARSEST_STAGE_STRIDE = 32


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, maps: Tensor) -> Tensor:
        return (self.branch(maps) + self.shortcut(maps)).relu()


class SingleLevel(nn.Sequential):
    levels = 1

    def forward(self, images: Tensor) -> list[Tensor]:
        return [super().forward(images)]


class Pyramid(nn.Module):
    """A map for each stage, finest first, and a last one that is every second cell of the coarsest."""

    def __init__(self, stages: Sequence[nn.Module], laterals: Sequence[nn.Module], outputs: Sequence[nn.Module]):
        super().__init__()
        self.stages, self.laterals, self.outputs = map(nn.ModuleList, (stages, laterals, outputs))
        self.subsample = nn.MaxPool2d(1, 2)
        self.levels = len(stages) + 1

    def forward(self, images: Tensor) -> list[Tensor]:
        maps, merged = images, []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            maps = stage(maps)
            merged.append(lateral(maps))
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + interpolate(merged[level + 1], scale_factor=2.0)
        features = [output(level) for output, level in zip(self.outputs, merged, strict=True)]
        return [*features, self.subsample(features[-1])]


def backbone(layers: Layers) -> SingleLevel | Pyramid:
    config = layers.config
    _, depth, form = config.choice("MODEL.BACKBONE.CONV_BODY", _BODIES).split("-")
    blocks = _BLOCKS[depth][: 3 if form == "C4" else 4]
    deformable = config["MODEL.RESNETS.STAGE_WITH_DCN"]
    if len(deformable) < len(blocks):
        config.reject("MODEL.RESNETS.STAGE_WITH_DCN", f"a list with an entry for each of {len(blocks)} stages")
    widths = [stage_width(layers, number) for number in range(1, len(blocks) + 1)]
    inputs = [config.size("MODEL.RESNETS.STEM_OUT_CHANNELS"), *widths]
    stages = [
        stage(layers, "backbone.body", i + 1, inputs[i], count, deformable=deformable[i])
        for i, count in enumerate(blocks)
    ]
    stages[0] = nn.Sequential(_stem(layers, inputs[0]), stages[0])
    if form != "FPN":
        if config[CHANNELS] != widths[-1]:
            config.reject(CHANNELS, f"{widths[-1]}, the width of the last stage")
        return SingleLevel(*stages)

    padding = config["DATALOADER.SIZE_DIVISIBILITY"]
    if padding <= 0 or padding % _COARSEST_STAGE_STRIDE:  # or the framework fails on most photos
        config.reject("DATALOADER.SIZE_DIVISIBILITY", f"a multiple of {_COARSEST_STAGE_STRIDE} with a feature pyramid")
    laterals = [_pyramid_conv(layers, f"fpn_inner{i + 1}", width, 1) for i, width in enumerate(widths)]
    outputs = [_pyramid_conv(layers, f"fpn_layer{i + 1}", config[CHANNELS], 3) for i in range(len(widths))]
    return Pyramid(stages, laterals, outputs)


def stage_width(layers: Layers, number: int) -> int:
    """The channels that a stage gives. Stages count from 1."""
    return layers.config.size("MODEL.RESNETS.RES2_OUT_CHANNELS") << (number - 1)


def stage(
    layers: Layers, owner: str, number: int, inputs: int, blocks: int, dilation: int = 1, deformable: bool = False
) -> nn.Sequential:
    """Bottleneck blocks. The first halves the size, except in stage 1 and in a dilated stage."""
    config, outputs = layers.config, stage_width(layers, number)
    kind = config.choice("MODEL.RESNETS.TRANS_FUNC", ("BottleneckWithFixedBatchNorm", "BottleneckWithGN"))
    groups = config.size("MODEL.RESNETS.NUM_GROUPS")
    inner = groups * config.size("MODEL.RESNETS.WIDTH_PER_GROUP") << (number - 1)

    def norm(key: str, width: int) -> nn.Module:
        return layers.norm(key, width, kind.endswith("GN"))

    def block(key: str, inputs: int, stride: int) -> Residual:
        first_stride, second_stride = (stride, 1) if config["MODEL.RESNETS.STRIDE_IN_1X1"] else (1, stride)
        branch = nn.Sequential(
            layers.conv(f"{key}.conv1", inputs, inner, 1, first_stride, bias=False),
            norm(f"{key}.bn1", inner),
            nn.ReLU(),
            layers.deformable_conv(f"{key}.conv2", inner, second_stride, groups)
            if deformable
            else layers.conv(f"{key}.conv2", inner, inner, 3, second_stride, dilation, groups, bias=False),
            norm(f"{key}.bn2", inner),
            nn.ReLU(),
            layers.conv(f"{key}.conv3", inner, outputs, bias=False),
            norm(f"{key}.bn3", outputs),
        )
        if inputs == outputs:
            return Residual(branch, nn.Identity())
        projection = layers.conv(f"{key}.downsample.0", inputs, outputs, 1, stride, bias=False)
        return Residual(branch, nn.Sequential(projection, norm(f"{key}.downsample.1", outputs)))

    first = block(f"{owner}.layer{number}.0", inputs, 2 if number > 1 and dilation == 1 else 1)
    return nn.Sequential(first, *(block(f"{owner}.layer{number}.{i}", outputs, 1) for i in range(1, blocks)))


def _stem(layers: Layers, width: int) -> nn.Module:
    kind = layers.config.choice("MODEL.RESNETS.STEM_FUNC", ("StemWithFixedBatchNorm", "StemWithGN"))
    conv = layers.conv("backbone.body.stem.conv1", 3, width, 7, stride=2, bias=False)
    norm = layers.norm("backbone.body.stem.bn1", width, kind.endswith("GN"))
    return nn.Sequential(conv, norm, nn.ReLU(), nn.MaxPool2d(3, 2, 1))


def _pyramid_conv(layers: Layers, name: str, inputs: int, kernel: int) -> nn.Module:
    config, key = layers.config, f"backbone.fpn.{name}"
    normed, rectified, width = config["MODEL.FPN.USE_GN"], config["MODEL.FPN.USE_RELU"], config.size(CHANNELS)
    conv = layers.conv(f"{key}.0" if normed or rectified else key, inputs, width, kernel, bias=not normed)
    norm = layers.norm(f"{key}.1", width, grouped=True) if normed else nn.Identity()
    return nn.Sequential(conv, norm, nn.ReLU() if rectified else nn.Identity())

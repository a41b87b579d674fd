"""Making layers, each under the name that a checkpoint stores it by. The networks are then free to take any form."""

from typing import TypeVar

from torch import Tensor, nn
from torchvision.ops import DeformConv2d, FrozenBatchNorm2d

from rpnkit.frameworks.maskrcnn_benchmark.config import Config

Layer = TypeVar("Layer", bound=nn.Module)

_TAPS = 9  # of a 3x3 kernel


class Layers:
    """`stored` has a checkpoint's keys, so loading one into it fills every layer that was made here."""

    def __init__(self, config: Config) -> None:
        self.config, self.stored = config, nn.Module()

    def keep(self, key: str, layer: Layer) -> Layer:
        *sections, name = key.split(".")
        owner = self.stored
        for section in sections:
            if not hasattr(owner, section):
                owner.add_module(section, nn.Module())
            owner = owner.get_submodule(section)
        owner.add_module(name, layer)
        return layer

    def conv(
        self,
        key: str,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> nn.Conv2d:
        """Padded so that only the stride changes the size."""
        return self.keep(
            key, nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups, bias)
        )

    def deformable_conv(self, key: str, width: int, stride: int, groups: int) -> nn.Module:
        modulated = self.config["MODEL.RESNETS.WITH_MODULATED_DCN"]
        offset_groups = self.config.size("MODEL.RESNETS.DEFORMABLE_GROUPS")
        if modulated and offset_groups > 1:  # the framework then reads past the end of its offsets
            self.config.reject("MODEL.RESNETS.DEFORMABLE_GROUPS", "1 with MODEL.RESNETS.WITH_MODULATED_DCN")
        if width % offset_groups:
            self.config.reject("MODEL.RESNETS.DEFORMABLE_GROUPS", f"a divisor of the stage's {width} channels")
        offsets = self.conv(f"{key}.offset", width, offset_groups * _TAPS * (3 if modulated else 2), 3, stride)
        conv = self.keep(f"{key}.conv", DeformConv2d(width, width, 3, stride, 1, groups=groups, bias=False))
        return Deformable(offsets, conv, modulated)

    def norm(self, key: str, width: int, grouped: bool) -> nn.Module:
        """GroupNorm, or else the framework's frozen batch norm, which has no epsilon."""
        if not grouped:
            return self.keep(key, FrozenBatchNorm2d(width, eps=0.0))
        config, by_size = self.config, self.config["MODEL.GROUP_NORM.DIM_PER_GP"] > 0
        if by_size and config["MODEL.GROUP_NORM.NUM_GROUPS"] != -1:
            config.reject("MODEL.GROUP_NORM.NUM_GROUPS", "-1 where MODEL.GROUP_NORM.DIM_PER_GP is given")
        setting = "MODEL.GROUP_NORM.DIM_PER_GP" if by_size else "MODEL.GROUP_NORM.NUM_GROUPS"
        if width % config.size(setting):
            config.reject(setting, f"a divisor of the {width} channels of {key}")
        groups = width // config[setting] if by_size else config[setting]
        return self.keep(key, nn.GroupNorm(groups, width, config["MODEL.GROUP_NORM.EPSILON"]))


class Deformable(nn.Module):
    """A 3x3 convolution whose taps are moved, and if `modulated` also weighted, by another's output."""

    def __init__(self, offsets: nn.Conv2d, conv: DeformConv2d, modulated: bool) -> None:
        super().__init__()
        self.offsets, self.conv, self.modulated = offsets, conv, modulated

    def forward(self, maps: Tensor) -> Tensor:
        if not self.modulated:
            return self.conv(maps, self.offsets(maps))
        offsets, weights = self.offsets(maps).split([2 * _TAPS, _TAPS], dim=1)
        return self.conv(maps, offsets, weights.sigmoid())

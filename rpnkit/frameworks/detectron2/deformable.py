"""detectron2's deformable convolutions, on a CPU. Its own kernels are for CUDA, and cannot be traced."""

from typing import Any

from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import Tensor, nn
from torchvision.ops import deform_conv2d


class _Portable(nn.Module):
    def forward(self: Any, maps: Tensor, offsets: Tensor, *modulation: Tensor) -> Tensor:
        if maps.is_cuda:
            return super().forward(maps, offsets, *modulation)
        geometry = (self.stride, self.padding, self.dilation)
        maps = deform_conv2d(maps, offsets, self.weight, self.bias, *geometry, *modulation)
        for finish in (self.norm, self.activation):
            maps = maps if finish is None else finish(maps)
        return maps


class PortableDeformConv(_Portable, DeformConv):
    pass


class PortableModulatedDeformConv(_Portable, ModulatedDeformConv):
    pass


_PORTABLE = {DeformConv: PortableDeformConv, ModulatedDeformConv: PortableModulatedDeformConv}


def make_portable(model: nn.Module) -> None:
    """Change the classes of the deformable convolutions in a view, or in a borrowed model."""
    for part in model.modules():
        if type(part) in _PORTABLE:
            part.__class__ = _PORTABLE[type(part)]

"""Layers of mmcv and mmdetection that do not trace as they are written, and equal ones that do."""

import math
from typing import Any

import torch
from mmcv import cnn, ops
from mmdet.models.backbones.swin import ShiftWindowMSA
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from rpnkit.frameworks.live.refusals import PROPOSALS_ROUTE, refuse
from rpnkit.frameworks.mmdetection.swin import GatheredWindowAttention

_FIRST_STAGE_REMEDY = "Leave the weights out to get the post-processor alone."


class _Deformable(nn.Module):
    """Either version of mmcv's deformable convolution, through torchvision's operator."""

    weight: Tensor
    stride: Any
    padding: Any
    dilation: Any

    def forward(self, features: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        bias = getattr(self, "bias", None)
        return deform_conv2d(features, offset, self.weight, bias, self.stride, self.padding, self.dilation, mask)


class _DeformableWithOffsets(_Deformable):
    conv_offset: nn.Module

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(features, self.conv_offset(features))


class _ModulatedWithOffsets(_Deformable):
    conv_offset: nn.Conv2d

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        taps = self.conv_offset.out_channels // 3
        offset, mask_logits = self.conv_offset(features).split([2 * taps, taps], 1)
        return super().forward(features, offset, mask_logits.sigmoid())


class _PositionalAttention(cnn.GeneralizedAttention):
    """Counts its positions in whole numbers. PyTorch's exporter mixes up the types of a range that ends at a float."""

    def get_position_embedding(
        self, height: int, width: int, key_height: int, key_width: int, step: int, key_step: int, *options: Any
    ) -> tuple[Tensor, Tensor]:
        device, dtype, channels = options
        periods = 1000 ** (4 / channels * torch.arange(math.ceil(channels / 4), device=device).to(dtype))

        def waves(queries: int, keys: int) -> Tensor:
            gaps = torch.arange(queries, device=device)[:, None] * step - torch.arange(keys, device=device) * key_step
            angles = gaps.to(dtype)[:, :, None] * self.position_magnitude / periods
            return torch.cat([angles.sin(), angles.cos()], 2)

        return waves(width, key_width), waves(height, key_height)


# Each takes over the attributes of the module that it stands in for.
_STAND_INS: dict[type, type[nn.Module]] = {
    ops.DeformConv2d: _Deformable,
    ops.ModulatedDeformConv2d: _Deformable,
    ops.DeformConv2dPack: _DeformableWithOffsets,
    ops.ModulatedDeformConv2dPack: _ModulatedWithOffsets,
    cnn.GeneralizedAttention: _PositionalAttention,
    ShiftWindowMSA: GatheredWindowAttention,
}
_NO_ONNX_FORM = {
    "BFP": "whose adaptive max pooling has no ONNX form",
}


def make_traceable(network: nn.Module, first_stage: bool) -> None:
    """Put stand-ins among the modules of a view, and refuse the layers that have none."""
    for name, module in network.named_modules():
        kind = type(module)
        if kind in _STAND_INS:
            module.__class__ = _STAND_INS[kind]
        elif kind in (cnn.ConvWS2d, cnn.ConvAWS2d):
            _standardise_once(module)
        elif reason := _obstacle(module):
            refuse(f"{name} ({kind.__name__}), {reason}", _FIRST_STAGE_REMEDY if first_stage else PROPOSALS_ROUTE)


def _obstacle(module: nn.Module) -> str | None:
    kind = type(module)
    if isinstance(module, ops.SyncBatchNorm) or (isinstance(module, ops.SAConv2d) and not module.use_deform):
        return None  # in eval mode these call only PyTorch
    if kind.__module__.startswith("mmcv.ops."):
        return "which calls a compiled operator of mmcv that has no ONNX form"
    return _NO_ONNX_FORM.get(kind.__name__) if kind.__module__.startswith(("mmcv.", "mmdet.")) else None


def _standardise_once(conv: Any) -> None:
    """Make a plain convolution of one that standardises its weights at every call, so that runtimes see constants."""
    with torch.no_grad():
        if isinstance(conv, cnn.ConvAWS2d):
            standardised = conv._get_weight(conv.weight)
        else:
            rows = conv.weight.float().flatten(1)
            standardised = (rows - rows.mean(1, keepdim=True)) / (rows.std(1, keepdim=True) + conv.eps)
    conv.__class__ = nn.Conv2d
    conv._parameters = dict(conv._parameters)  # the view shared this table with the user's model
    conv.weight = nn.Parameter(standardised.view_as(conv.weight).to(conv.weight), requires_grad=False)

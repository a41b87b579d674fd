"""The bodies of MultiLevelRoiAlign for a GPU: one for ONNX Runtime's CUDA provider, one for TensorRT's layers."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rpnkit.export.operators import divide, inverse_permutation, nonzero, take
from rpnkit.export.pooling import locate
from rpnkit.export.ranking import top_k_on_gpu
from rpnkit.export.rows import packed_positions
from rpnkit.export.tracing import repeat
from rpnkit.reference.boxes import sides
from rpnkit.reference.pooling import assign_levels
from rpnkit.reference.sampling import Axis, axis_taps
from rpnkit.spec import RoiAlignSpec

# Where the rows are cut once they are sorted by their number of samples, most first. It steers only the speed.
_GROUP_ENDS = (1 / 8, 1 / 2)


class OperatorRoiAlign(nn.Module):
    """(features..., boxes [N, R, 4], counts) to [rows, C, P, P], by one RoiAlign operator for each level."""

    def __init__(self, spec: RoiAlignSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, *inputs: Tensor) -> Tensor:
        *features, padded, counts = inputs
        positions = packed_positions(counts, padded.shape[1])
        boxes, images = take(padded.flatten(0, 1), positions), divide(positions, padded.shape[1])
        if len(features) == 1:
            return self._pool(features[0], self.spec.strides[0], boxes, images)

        levels = assign_levels(self.spec, boxes)
        members = [nonzero(levels == level)[:, 0] for level in range(len(features))]
        pooled = [
            self._pool(feature, stride, take(boxes, rows), take(images, rows))
            for feature, stride, rows in zip(features, self.spec.strides, members, strict=True)
        ]
        return take(torch.cat(pooled), inverse_permutation(torch.cat(members)))

    def _pool(self, feature: Tensor, stride: int, boxes: Tensor, images: Tensor) -> Tensor:
        spec, bins = self.spec, self.spec.output_size
        if spec.aligned and not spec.sampling_ratio:
            # An empty box has no samples, and CUDA's kernel divides by their number. A box off the map gives 0 too.
            width, height = sides(boxes * (1 / stride) - 0.5).split(1, 1)
            off_the_map = torch.tensor([-4.0, -4.0, -3.0, -3.0]) * stride
            boxes = torch.where((width > 0) & (height > 0), boxes, off_the_map)
        settings: dict[str, Any] = {
            "coordinate_transformation_mode": "half_pixel" if spec.aligned else "output_half_pixel",
            "output_height": bins,
            "output_width": bins,
            "sampling_ratio": spec.sampling_ratio,
            "spatial_scale": 1 / stride,
        }
        shape = [boxes.shape[0], feature.shape[1], bins, bins]
        return torch.onnx.ops.symbolic("RoiAlign", [feature, boxes, images], settings, dtype=feature.dtype, shape=shape)


class SampledRoiAlign(nn.Module):
    """The same for all N * R rows, with fixed shapes: a loop adds one sample of every bin at a time."""

    def __init__(self, spec: RoiAlignSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, *inputs: Tensor) -> Tensor:
        *features, boxes, _ = inputs
        batch, rows = boxes.shape[:2]
        pixels, origin, y, x = locate(self.spec, features, boxes, torch.arange(batch * rows))
        axes = torch.stack([*y, *x])
        if self.spec.sampling_ratio:
            return self._pool(pixels, origin, axes).permute(0, 3, 1, 2)

        # A loop runs as long as its largest box needs, so boxes with like numbers of samples share one.
        _, order = top_k_on_gpu((y.samples * x.samples).reshape(batch, rows), rows, rows)
        order = (order + torch.arange(batch).unsqueeze(1) * rows).transpose(0, 1)
        ends = sorted({0, *(int(share * rows) for share in _GROUP_ENDS), rows})
        groups = [order[begin:end].flatten() for begin, end in pairwise(ends)]
        pooled = torch.cat([self._pool(pixels, take(origin, group), take(axes, group, 1)) for group in groups])
        return take(pooled, inverse_permutation(order.flatten())).permute(0, 3, 1, 2)

    def _pool(self, pixels: Tensor, origin: Tensor, axes: Tensor) -> Tensor:
        """[n, P, P, C] for the boxes with `origin` [n] and `axes` [8, n], the fields of their y and x `Axis`."""
        bins = self.spec.output_size
        zeros = pixels.new_zeros(origin.shape[0], bins, bins, pixels.shape[1])
        return repeat(self._add_sample, [torch.tensor(0.0), zeros], [pixels, origin, axes])[1]

    def _add_sample(
        self, number: Tensor, total: Tensor, pixels: Tensor, origin: Tensor, axes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        y, x = (Axis(*half.unbind(0)) for half in axes.split(4))
        across = x.samples.clamp(min=1).unsqueeze(1)
        sample_y = ((number + 0.5) / across).floor()
        rows, down = axis_taps(y, self.spec.output_size, sample_y)
        columns, along = axis_taps(x, self.spec.output_size, number - sample_y * across)
        starts = origin[:, None, None] + rows * x.extent.long()[:, None, None]
        for i in range(2):
            for j in range(2):
                weight = down[:, :, i, None] * along[:, None, :, j]
                total = total + weight.unsqueeze(3) * take(pixels, starts[:, :, i, None] + columns[:, None, :, j])
        return number + 1 < (y.samples * x.samples).amax(0), number + 1, total

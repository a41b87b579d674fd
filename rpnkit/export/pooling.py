"""MultiLevelRoiAlign, and the packing of rows around the heads.

The default bodies give the heads only the real rows. The plain ones give them all rows, so that no shape depends
on the data.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rpnkit.export.operators import as_size, divide, nonzero, reshape, size_table, take
from rpnkit.export.tracing import repeat
from rpnkit.reference.pooling import assign_levels
from rpnkit.reference.rows import real_rows
from rpnkit.reference.sampling import Axis, axis_taps, box_axes
from rpnkit.spec import RoiAlignSpec


def packed_positions(counts: Tensor, size: int) -> Tensor:
    """The flat positions of the real rows. Row 0 stands in if there is none, as heads refuse an empty batch."""
    real = real_rows(counts, size).flatten()
    stand_in = (torch.arange(real.shape[0]) == 0) & (counts.sum() == 0)
    return nonzero(real | stand_in)[:, 0]


def pack_rows(values: Tensor, counts: Tensor) -> Tensor:
    return take(values.flatten(), packed_positions(counts, values.shape[1]))


def pack_all_rows(values: Tensor, counts: Tensor) -> Tensor:
    return values.flatten()


class PadRows(nn.Module):
    """Packed rows to [N, size, ...], zero padded."""

    def __init__(self, size: int, plain: bool = False) -> None:
        super().__init__()
        self.size, self.plain = size, plain

    def forward(self, packed: Tensor, counts: Tensor) -> Tensor:
        real = real_rows(counts, self.size)
        rank = torch.arange(real.numel()) if self.plain else real.flatten().long().cumsum(0) - 1
        with_zeros = torch.cat([packed.new_zeros(1, *packed.shape[1:]), packed])
        return take(with_zeros, (rank.reshape_as(real) + 1) * real.long())


class _Taps(NamedTuple):
    """What n boxes read along one axis."""

    first: Tensor  # [n]: pixel
    length: Tensor  # [n]: pixels
    offsets: Tensor  # [n, P, taps], from the first
    weights: Tensor  # [n, P, taps]


class MultiLevelRoiAlign(nn.Module):
    """(features..., boxes [N, R, 4], counts) to [rows, C, P, P].

    ONNX Runtime's RoiAlign reads one channel at a time. This gathers each box's pixels with all their channels,
    and pools them by one matrix product for each axis, whatever the number of samples.
    """

    def __init__(self, spec: RoiAlignSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, *inputs: Tensor) -> Tensor:
        *features, boxes, counts = inputs
        bins, channels = self.spec.output_size, features[0].shape[1]
        pixels, origin, *axes = _locate(self.spec, features, boxes, packed_positions(counts, boxes.shape[1]))
        y, x = (self._taps(axis) for axis in axes)

        # Boxes are pooled in chunks padded to one patch shape, so like shapes go together. A chunk stays in cache.
        count, chunk = origin.shape[0], _chunk_size(bins)
        band = divide(y.length, 3)
        snake = 1 - 2 * (band - 2 * divide(band, 2))
        order = (band * 2**20 + snake * x.length).sort().indices
        rounds = (count + chunk - 1) // chunk
        members = take(order, torch.arange(rounds * chunk).clamp(max=count - 1))
        begins = torch.arange(rounds) * chunk
        (rows, down, y_ends), (columns, across, x_ends) = (_tables(taps, members, begins, chunk) for taps in (y, x))
        rows = take(origin, members).unsqueeze(1) + rows * take(axes[1].extent.long(), members).unsqueeze(1)
        tables = [rows.unsqueeze(2), columns.unsqueeze(1), down, across.unsqueeze(1)]
        bounds = [torch.stack([begins, torch.zeros_like(begins)], 1), y_ends, x_ends]
        stacked = [(torch.float32, (rounds, chunk, channels, bins * bins))]
        _, pooled = repeat(partial(_pool_chunk, chunk), [torch.tensor(0)], [pixels, *tables, *bounds], stacked)
        return take(pooled.reshape(-1, channels, bins, bins), order.scatter(0, order, torch.arange(count)))

    def _taps(self, axis: Axis) -> _Taps:
        samples = self.spec.sampling_ratio or as_size(axis.samples.amax(0).long())
        taps, weights = axis_taps(axis, self.spec.output_size, torch.arange(samples).float().unsqueeze(0))
        first = taps[:, 0, 0]
        offsets = taps - first[:, None, None]
        return _Taps(first, offsets.flatten(1).float().amax(1).long() + 1, offsets, weights)


def _chunk_size(bins: int) -> int:
    """Larger outputs are the mask head's, whose few boxes vary more in shape."""
    return 8 if bins <= 7 else 2


def _tables(taps: _Taps, members: Tensor, begins: Tensor, chunk: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels [m, longest] of `members`, their weights in each bin [m, P, longest], and where each chunk ends."""
    first, length, offsets, weights = (take(values, members) for values in taps)
    longest = as_size(length.amax(0))
    # Padding repeats a box's own last pixel at weight zero, so it never reads another image.
    pixels = first.unsqueeze(1) + torch.minimum(torch.arange(longest), length.unsqueeze(1) - 1)
    dense = weights.new_zeros(*weights.shape[:2], longest).scatter_add(2, offsets, weights)
    return pixels, dense, torch.stack([begins + chunk, length.reshape(-1, chunk).amax(1)], 1)


def _pool_chunk(chunk: int, done: Tensor, pixels: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """This runs a hundred times an image, so all that can be is worked out before the loop."""
    rows, columns, down, across, *bounds = inputs
    begin, y_end, x_end = (take(values, done) for values in bounds)
    height, width = as_size(y_end[1]), as_size(x_end[1])

    def part(table: Tensor, end: Tensor, axis: int, size: Any) -> Tensor:
        shape = [chunk, *table.shape[1:axis], size, *table.shape[axis + 1 :]]
        slicing = [table, begin, end, torch.tensor([0, axis])]
        return torch.onnx.ops.symbolic("Slice", slicing, dtype=table.dtype, shape=shape)

    patch = take(pixels, part(rows, y_end, 1, height) + part(columns, x_end, 2, width))
    bins, channels = down.shape[1], pixels.shape[1]
    by_row = part(down, y_end, 2, height) @ reshape(patch, [0, 0, -1], [chunk, height, width * channels])
    pooled = part(across, x_end, 3, width) @ reshape(by_row, [0, 0, -1, channels], [chunk, bins, width, channels])
    done = done + 1
    return done < bounds[0].shape[0], done, pooled.flatten(1, 2).transpose(1, 2)


class SampledRoiAlign(nn.Module):
    """`MultiLevelRoiAlign` for all N * R rows with fixed shapes: a loop adds one sample of every bin at a time."""

    def __init__(self, spec: RoiAlignSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, *inputs: Tensor) -> Tensor:
        *features, boxes, _ = inputs
        bins, rows = self.spec.output_size, boxes.shape[0] * boxes.shape[1]
        pixels, origin, y, x = _locate(self.spec, features, boxes, torch.arange(rows))
        total = pixels.new_zeros(rows, bins, bins, pixels.shape[1])
        _, total = repeat(self._add_sample, [torch.tensor(0.0), total], [pixels, origin, torch.stack([*y, *x])])
        return total.permute(0, 3, 1, 2)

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


def _locate(
    spec: RoiAlignSpec, features: Sequence[Tensor], boxes: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Axis, Axis]:
    """Every level's pixels as rows [n, C]; and for the boxes at `positions`, their map's first row and their axes."""
    pixels = torch.cat([t.flatten(2).transpose(1, 2) for t in features], 1)
    grids = size_table([t.shape[2:] for t in features])
    areas = grids[:, 0] * grids[:, 1]
    chosen = take(boxes.flatten(0, 1), positions)
    levels = assign_levels(spec, chosen)
    origin = divide(positions, boxes.shape[1]) * pixels.shape[1] + take(areas.cumsum(0) - areas, levels)
    return pixels.flatten(0, 1), origin, *box_axes(spec, chosen, levels, grids)

"""MultiLevelRoiAlign, and the packing of rows around the heads.

The default bodies give the heads only the real rows. The plain ones give them all rows, so that no shape depends
on the data.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rpnkit.export.operators import as_size, divide, nonzero, size_table, take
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
        pixels, origin, y, x = _locate(self.spec, features, boxes, packed_positions(counts, boxes.shape[1]))
        (top, height, down), (left, width, across) = (self._patch_weights(axis) for axis in (y, x))
        pitch = x.extent.long()
        patches = torch.stack([origin + top * pitch + left, pitch, height, width], 1)

        # Boxes are pooled in chunks padded to one patch shape, so like shapes go together. A chunk stays in cache.
        count, chunk = origin.shape[0], _chunk_size(bins)
        band = divide(height, 4)
        snake = 1 - 2 * (band - 2 * divide(band, 2))
        order = (band * 2**20 + snake * width).sort().indices
        rounds = (count + chunk - 1) // chunk
        chunks = take(order, torch.arange(rounds * chunk).clamp(max=count - 1)).reshape(rounds, chunk)
        stacked = [(torch.float32, (rounds, chunk, channels, bins * bins))]
        _, pooled = repeat(_pool_chunk, [torch.tensor(0)], [chunks, patches, down, across, pixels], stacked)
        return take(pooled.reshape(-1, channels, bins, bins), order.scatter(0, order, torch.arange(count)))

    def _patch_weights(self, axis: Axis) -> tuple[Tensor, Tensor, Tensor]:
        """Each box's first pixel [n] and number of pixels [n], and their weights in each bin [n, P, longest]."""
        samples = self.spec.sampling_ratio or as_size(axis.samples.amax(0).long())
        taps, weights = axis_taps(axis, self.spec.output_size, torch.arange(samples).float().unsqueeze(0))
        first = taps[:, 0, 0]
        taps = taps - first[:, None, None]
        length = taps.flatten(1).float().amax(1).long() + 1
        dense = weights.new_zeros(taps.shape[0], taps.shape[1], as_size(length.amax(0)))
        return first, length, dense.scatter_add(2, taps, weights)


def _chunk_size(bins: int) -> int:
    """Larger outputs are the mask head's, whose few boxes vary more in shape."""
    return 16 if bins <= 7 else 4


def _pool_chunk(
    done: Tensor, chunks: Tensor, patches: Tensor, down: Tensor, across: Tensor, pixels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    members = take(chunks, done)
    corner, pitch, heights, widths = take(patches, members).unbind(1)
    rows, columns = torch.arange(as_size(heights.amax(0))), torch.arange(as_size(widths.amax(0)))
    # Padding repeats a box's own last pixels at weight zero, so it never reads another image.
    starts = corner.unsqueeze(1) + torch.minimum(rows, heights.unsqueeze(1) - 1) * pitch.unsqueeze(1)
    patch = take(pixels, starts.unsqueeze(2) + torch.minimum(columns, widths.unsqueeze(1) - 1).unsqueeze(1))
    by_row = take(take(down, members), rows, 2) @ patch.flatten(2)
    by_row = by_row.reshape(*by_row.shape[:2], -1, pixels.shape[1])
    pooled = take(take(across, members), columns, 2).unsqueeze(1) @ by_row
    return done + 1 < chunks.shape[0], done + 1, pooled.flatten(1, 2).transpose(1, 2)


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

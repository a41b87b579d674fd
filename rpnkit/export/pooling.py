"""The body of MultiLevelRoiAlign for a CPU."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rpnkit.export.operators import as_size, divide, inverse_permutation, reshape, size_table, take
from rpnkit.export.rows import packed_positions
from rpnkit.export.tracing import repeat
from rpnkit.reference.pooling import assign_levels
from rpnkit.reference.sampling import Axis, axis_taps, box_axes
from rpnkit.spec import RoiAlignSpec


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
        pixels, origin, *axes = locate(self.spec, features, boxes, packed_positions(counts, boxes.shape[1]))
        y, x = (self._taps(axis) for axis in axes)

        # 1. Boxes are pooled in chunks padded to one patch shape, so like shapes go together. A chunk stays in cache.
        count, chunk = origin.shape[0], _chunk_size(bins)
        order = _by_shape(y.length, x.length)
        rounds = (count + chunk - 1) // chunk
        members = take(order, torch.arange(rounds * chunk).clamp(max=count - 1))

        # 2. Work out which pixels each box reads, and their weights.
        begins = torch.arange(rounds) * chunk
        (rows, down, y_ends), (columns, across, x_ends) = (_tables(taps, members, begins, chunk) for taps in (y, x))
        rows = take(origin, members).unsqueeze(1) + rows * take(axes[1].extent.long(), members).unsqueeze(1)
        tables = [rows.unsqueeze(2), columns.unsqueeze(1), down, across.unsqueeze(1)]
        bounds = [torch.stack([begins, torch.zeros_like(begins)], 1), y_ends, x_ends]

        # 3. Pool a chunk in each round, and put the rows back in their order.
        stacked = [(torch.float32, (rounds, chunk, channels, bins * bins))]
        fixed, trips = [pixels, *tables, *bounds], torch.full((), rounds, dtype=torch.int64)
        _, pooled = repeat(partial(_pool_chunk, chunk), [torch.tensor(0)], fixed, stacked, rounds=trips)
        return take(pooled.reshape(-1, channels, bins, bins), inverse_permutation(order))

    def _taps(self, axis: Axis) -> _Taps:
        samples = self.spec.sampling_ratio or as_size(axis.samples.amax(0).long())
        taps, weights = axis_taps(axis, self.spec.output_size, torch.arange(samples).float().unsqueeze(0))
        first = taps[:, 0, 0]
        offsets = taps - first[:, None, None]
        return _Taps(first, offsets.flatten(1).float().amax(1).long() + 1, offsets, weights)


def _by_shape(heights: Tensor, widths: Tensor) -> Tensor:
    """An order in which neighbours have like shapes: by bands of height, and by width within a band."""
    band = divide(heights, 3)
    # Every other band runs from wide to narrow, so that the width does not jump where two bands meet.
    is_even = band == 2 * divide(band, 2)
    return (band * 2**20 + torch.where(is_even, widths, -widths)).sort().indices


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


def locate(
    spec: RoiAlignSpec, features: Sequence[Tensor], boxes: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Axis, Axis]:
    """Every level's pixels as rows [n, C]; and for the boxes at `positions`, their map's first row and their axes."""
    # Read only through this transpose, which ONNX Runtime cancels if the network has its channels last.
    maps = [t.permute(0, 2, 3, 1) for t in features]
    pixels = torch.cat([t.flatten(1, 2) for t in maps], 1)
    grids = size_table([t.shape[1:3] for t in maps])
    first_rows = size_table([[0, *accumulate(t.shape[1] * t.shape[2] for t in maps[:-1])]])[0]
    chosen = take(boxes.flatten(0, 1), positions)
    levels = assign_levels(spec, chosen)
    origin = divide(positions, boxes.shape[1]) * pixels.shape[1] + take(first_rows, levels)
    return pixels.flatten(0, 1), origin, *box_axes(spec, chosen, levels, grids)

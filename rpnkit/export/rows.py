"""The packing of rows around the heads.

The default bodies give the heads only the real rows. The plain ones give them all rows, so that no shape depends
on the data.
"""

import torch
from torch import Tensor, nn

from rpnkit.export.operators import nonzero, take
from rpnkit.reference.rows import real_rows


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
        first_rows = torch.arange(counts.shape[0]) * self.size if self.plain else counts.cumsum(0) - counts
        after_zero_row = first_rows.unsqueeze(1) + torch.arange(1, self.size + 1)
        with_zero_row = torch.cat([packed.new_zeros(1, *packed.shape[1:]), packed])
        return take(with_zero_row, after_zero_row * real_rows(counts, self.size).long())

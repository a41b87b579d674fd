"""Swin's shifted windows, with no branch on the image's size."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_MASKED = -100.0  # as mmdetection adds it to the attention between tokens that only the shift brought together


class GatheredWindowAttention(nn.Module):
    """Stands in for ShiftWindowMSA. One gather pads, shifts and cuts the windows, and another undoes all three."""

    window_size: int
    shift_size: int
    w_msa: nn.Module

    def forward(self, tokens: Tensor, size: tuple[int, int]) -> Tensor:
        """`tokens` are [N, height * width, C], row by row, and so is the result."""
        (height, width), side, channels = size, self.window_size, tokens.shape[2]
        # 1. Find the token at each place of each window. The padding reads one more token, of zeros.
        (rows, rows_wrapped), (columns, columns_wrapped) = (self._sources(length, tokens) for length in size)
        rows, columns = rows[:, None, :, None], columns[None, :, None, :]  # [windows down, across, side, side]
        sources = torch.where((rows < height) & (columns < width), rows * width + columns, height * width)
        windows = functional.pad(tokens, (0, 0, 0, 1)).index_select(1, sources.flatten())
        # 2. Attend within each window.
        mask = None
        if self.shift_size:
            regions = (2 * rows_wrapped[:, None, :, None] + columns_wrapped[None, :, None, :]).reshape(-1, side**2)
            mask = (regions[:, None] != regions[:, :, None]).to(tokens.dtype) * _MASKED
        attended = self.w_msa(windows.reshape(-1, side**2, channels), mask=mask).reshape_as(windows)
        # 3. Find the place of each token.
        (window_row, row), (window_column, column) = (self._places(length, tokens) for length in size)
        window = window_row[:, None] * self._windows(width) + window_column
        return attended.index_select(1, (window * side**2 + row[:, None] * side + column).flatten())

    def _windows(self, length: int) -> int:
        return (length + self.window_size - 1) // self.window_size

    def _sources(self, length: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Along one axis, [windows, side]: the padded position that each place shows, and 1 where it wrapped round."""
        padded = self._windows(length) * self.window_size
        shifted = torch.arange(padded, device=like.device).reshape(-1, self.window_size) + self.shift_size
        wrapped = (shifted >= padded).long()
        return shifted - wrapped * padded, wrapped

    def _places(self, length: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Along one axis, [length]: each position's window, and its place in that."""
        shifted = torch.arange(length, device=like.device) - self.shift_size
        shifted = shifted + (shifted < 0).long() * (self._windows(length) * self.window_size)
        window = shifted.div(self.window_size, rounding_mode="trunc")
        return window, shifted - window * self.window_size

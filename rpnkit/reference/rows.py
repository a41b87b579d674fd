"""Between each image's real rows and the fixed-size, zero-padded form."""

from collections.abc import Sequence

import torch
from torch import Tensor


def pad_rows(per_image: Sequence[Tensor], size: int) -> tuple[Tensor, Tensor]:
    """[N, size, ...] zero padded, and the int32 counts [N]."""
    first = per_image[0]
    padded = first.new_zeros(len(per_image), size, *first.shape[1:])
    for image, rows in enumerate(per_image):
        padded[image, : len(rows)] = rows
    return padded, torch.tensor([len(rows) for rows in per_image], dtype=torch.int32, device=first.device)


def real_rows(counts: Tensor, size: int) -> Tensor:
    """[N, size] bool: which rows are not padding."""
    return torch.arange(size, device=counts.device) < counts[:, None]


def pack_rows(padded: Tensor, counts: Tensor) -> Tensor:
    """[N, R, ...] to the real rows of all images, one after another."""
    return padded[real_rows(counts, padded.shape[1])]


def unpack_rows(packed: Tensor, counts: Tensor, size: int) -> Tensor:
    """The real rows of all images to [N, size, ...], zero padded."""
    padded = packed.new_zeros(len(counts), size, *packed.shape[1:])
    padded[real_rows(counts, size)] = packed
    return padded

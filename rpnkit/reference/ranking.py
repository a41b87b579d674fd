"""Top-k with the contract's tie order."""

import torch
from torch import Tensor


def best_first(scores: Tensor, k: int | None = None) -> Tensor:
    """Indices of the `k` highest of `scores` [n], descending; the lower index wins a tie.

    NaN and -Inf are left out, so there may be fewer than `k`.
    """
    eligible = scores > -torch.inf
    if k is not None and k < len(scores):
        # `topk` orders ties as it likes, so it only says how high a score must be.
        eligible &= scores >= scores.where(eligible, -torch.inf).topk(k).values[-1]
    contenders = eligible.nonzero()[:, 0]
    return contenders[scores[contenders].argsort(descending=True, stable=True)[:k]]

"""Top-k with the contract's tie order."""

import torch
from torch import Tensor


def best_first(scores: Tensor, k: int | None = None) -> Tensor:
    """Indices of the `k` highest of `scores` [n], descending; the lower index wins a tie.

    NaN and -Inf are left out, so there may be fewer than `k`.
    """
    contenders = (scores > -torch.inf).nonzero()[:, 0] if k is None or 2 * k > len(scores) else _at_least(scores, k)
    return contenders[scores[contenders].argsort(descending=True, stable=True)[:k]]


def _at_least(scores: Tensor, k: int) -> Tensor:
    """Ascending indices of a few more scores than the best `k`, and of all that tie with them."""
    # k group maxima are k different scores, so the k-th of them is a lower bound on the k-th score.
    groups = min(4 * k, len(scores))
    rows = len(scores) // groups
    lowest = torch.finfo(scores.dtype).min
    maxima = scores[: rows * groups].reshape(rows, groups).amax(0).nan_to_num(lowest, torch.inf, lowest)
    return (scores >= maxima.kthvalue(groups - k + 1).values).nonzero()[:, 0]

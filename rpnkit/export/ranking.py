"""Exact top-k for each kind of device. These run only when traced.

Backends disagree about what TopK returns once the real scores run out: some give the lowest finite float, with an
index that was never set. So every index is brought into range, and a result counts only if that score is there.
"""

from typing import Any

import torch
from torch import Tensor

ABSENT = -torch.inf  # the score of a dropped row: shapes stay fixed
_TENSORRT_MAX_K = 3840
_CHUNK = 4096  # what a GPU sorts in one block
_FEW_CHUNKS = 4  # sorting this many in turn costs no more than a further round's operators


def pad_absent(scores: Tensor, count: Any) -> Tensor:
    """`scores` [B, n] followed by `count` absent ones."""
    return torch.cat([scores, scores.new_full((scores.shape[0], count), ABSENT)], 1)


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best `k` of `scores` [B, n], which hold no NaN; the lower index wins a tie. n may be less than `k`.

    Returns:
        scores: [B, k], descending.
        indices: [B, k]; any index below n where the score is absent.
    """
    return _confirmed(scores, *pad_absent(scores, k).topk(k))


def top_k_of_many(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`top_k` where n is far above `k`, in about half the time on a CPU.

    ONNX Runtime starts a heap with the first k scores, and pays for each that it replaces. So those are made a
    lower bound on the k-th score: k group maxima are k different scores.
    """
    groups = 3 * k + 1  # not a round number, so that a group is seldom one column of the grid
    rows = scores.shape[1] // groups + 1
    maxima = pad_absent(scores, rows * groups - scores.shape[1]).unflatten(1, (rows, groups)).amax(1)
    bound = maxima.topk(k, sorted=False).values.amin(1, keepdim=True).clamp(max=1e30)
    # Strictly below, or it would win the ties. If a backend gave the lowest float for -inf, this overflows to -inf.
    below = bound - (bound.abs() + 1) * 1e-6
    best, indices = torch.cat([below.expand(-1, k), scores], 1).topk(k)
    return _confirmed(scores, best, indices - k)


def top_k_on_gpu(scores: Tensor, k: int, usual_count: float) -> tuple[Tensor, Tensor]:
    """`top_k` for a GPU, which gives each row to one block. `usual_count` is about n, and steers only the speed.

    A long row is cut into chunks that are ranked side by side, and their winners make a shorter row.
    """
    if k > _TENSORRT_MAX_K:
        return _top_k_in_rounds(scores, k)
    width = max(_CHUNK, 4 * k)
    if usual_count <= _FEW_CHUNKS * width:
        return top_k(scores, k)
    chunks = scores.shape[1] // width + 2  # never 1, which tracing would take as fixed
    padded = pad_absent(scores, chunks * width - scores.shape[1])
    winners, within_chunk = padded.unflatten(1, (chunks, width)).topk(k)
    origins = within_chunk + torch.arange(chunks).unsqueeze(1) * width
    best, indices = top_k_on_gpu(winners.flatten(1), k, usual_count * k / width)
    return _confirmed(scores, best, origins.flatten(1).gather(1, indices))


def differs_on_gpu(k: int, usual_count: float) -> bool:
    """Whether `top_k_on_gpu` is more than `top_k`, and so worth a body of its own."""
    return k > _TENSORRT_MAX_K or usual_count > _FEW_CHUNKS * max(_CHUNK, 4 * k)


def distinct_slots(padded: Tensor, best: Tensor, indices: Tensor) -> Tensor:
    """The `indices` [B, k] of a ranking of `padded`, which ends in k absent scores, made fit to scatter by.

    Each absent row is given one of those k, since TensorRT leaves two writes to one slot undefined.
    """
    k = indices.shape[1]
    return torch.where(best > ABSENT, indices, torch.arange(k) + (padded.shape[1] - k))


def _top_k_in_rounds(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Takes as many as TensorRT allows, strikes them out, and goes on."""
    waiting = pad_absent(scores, _TENSORRT_MAX_K)
    rounds: list[tuple[Tensor, Tensor]] = []
    for done in range(0, k, _TENSORRT_MAX_K):
        if rounds:
            taken, indices = rounds[-1]
            waiting = waiting.scatter(1, distinct_slots(waiting, taken, indices), torch.full_like(taken, ABSENT))
        rounds.append(_confirmed(waiting, *waiting.topk(min(_TENSORRT_MAX_K, k - done))))
    best, indices = (torch.cat(parts, 1) for parts in zip(*rounds, strict=True))
    return best, indices.clamp(max=scores.shape[1] - 1)


def _confirmed(scores: Tensor, best: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`best`, absent wherever `scores` does not hold it at its index; and `indices`, all within `scores`."""
    indices = indices.clamp(0, scores.shape[1] - 1)
    return torch.where(scores.gather(1, indices) == best, best, ABSENT), indices

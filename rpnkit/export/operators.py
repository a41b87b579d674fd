"""Ranking, NMS and indexing, each as the few standard ONNX operators that it needs. These run only when traced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

ABSENT = -torch.inf  # the score of a dropped row: shapes stay fixed
TENSORRT_MAX_K = 3840


def pad_absent(scores: Tensor, count: Any) -> Tensor:
    """`scores` [B, n] followed by `count` absent ones."""
    return torch.cat([scores, scores.new_full((scores.shape[0], count), ABSENT)], 1)


def top_k(scores: Tensor, k: int, plain: bool = False) -> tuple[Tensor, Tensor]:
    """The best `k` of `scores` [B, n], which hold no NaN; the lower index wins a tie. n may be less than `k`.

    Returns:
        scores: [B, k], descending.
        indices: [B, k]; 0 where the score is absent.
    """
    scores = pad_absent(scores, k)
    per_round = TENSORRT_MAX_K if plain else k
    rounds: list[Any] = []
    for done in range(0, k, per_round):
        if rounds:
            scores = scores.scatter(1, rounds[-1].indices, torch.full_like(rounds[-1].values, ABSENT))
        rounds.append(scores.topk(min(per_round, k - done)))
    best, indices = (torch.cat(parts, 1) for parts in zip(*rounds, strict=True))
    return best, indices * (best > ABSENT).long()


def top_k_of_many(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`top_k` where n is far above `k`, in about half the time on a CPU.

    ONNX Runtime starts a heap with the first k scores, and pays for each that it replaces. So those are made a
    lower bound on the k-th score: k group maxima are k different scores.
    """
    groups = 3 * k + 1  # not a round number, so that a group is seldom one column of the grid
    rows = scores.shape[1] // groups + 1
    maxima = pad_absent(scores, rows * groups - scores.shape[1]).unflatten(1, (rows, groups)).amax(1)
    bound = maxima.topk(k, sorted=False).values.amin(1, keepdim=True).clamp(max=1e30)
    below = bound - (bound.abs() + 1) * 1e-6  # strictly, or it would win the ties
    best, indices = torch.cat([below.expand(-1, k), scores], 1).topk(k)
    return best, (indices - k) * (best > ABSENT).long()


def divide(indices: Tensor, by: Tensor | int) -> Tensor:
    """`indices // by` for indices of 0 or more, as one operator; PyTorch's own adds eight for the signs."""
    divisor = torch.tensor(by) if isinstance(by, int) else by
    return torch.onnx.ops.symbolic("Div", [indices, divisor], dtype=indices.dtype, shape=list(indices.shape))


def size_table(rows: Sequence[Sequence[Any]]) -> Tensor:
    """An int64 matrix of sizes that may be symbolic."""
    return torch.cat([torch.full((1,), size, dtype=torch.int64) for row in rows for size in row]).view(len(rows), -1)


def take(values: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """NumPy's `take`, as one Gather. Indexing would export as the slower GatherND, between transposes."""
    shape = [*values.shape[:axis], *indices.shape, *values.shape[axis + 1 :]]
    return torch.onnx.ops.symbolic("Gather", [values, indices], {"axis": axis}, dtype=values.dtype, shape=shape)


def reshape(values: Tensor, pattern: Sequence[int], shape: Sequence[Any]) -> Tensor:
    """To `shape`, which a constant `pattern` gives: 0 keeps a size, and -1 is the rest. No size is computed."""
    return torch.onnx.ops.symbolic("Reshape", [values, torch.tensor(pattern)], dtype=values.dtype, shape=list(shape))


def gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """[B, k, 4] from `boxes` [B, n, 4] and `indices` [B, k]."""
    return boxes.gather(1, indices.unsqueeze(2).expand(-1, -1, 4))


def non_max_suppression(boxes: Tensor, scores: Tensor, threshold: float, cap: int, ordered: bool = False) -> Tensor:
    """`scores` [B, n], absent where `boxes` [B, n, 4] lose to NMS within their row, or come after `cap` winners.

    If the rows are `ordered`, the operator is given the negated rank, so that no backend meets a tie.
    """
    priority, floor = scores, ABSENT
    if ordered:
        floor = -1e9
        priority = torch.where(scores > ABSENT, -torch.arange(scores.shape[1], dtype=torch.float32), 2 * floor)
    selected = torch.onnx.ops.symbolic(
        "NonMaxSuppression",
        [boxes, priority.unsqueeze(1), torch.tensor([cap]), torch.tensor([threshold]), torch.tensor([floor])],
        dtype=torch.int64,
        shape=[nonzero(scores).shape[0], 3],  # only lends a fresh symbolic size; it is not in the graph
    )
    winners, flat = selected[:, 0] * scores.shape[1] + selected[:, 2], scores.flatten()
    return torch.full_like(flat, ABSENT).scatter(0, winners, flat.gather(0, winners)).reshape_as(scores)


def nonzero(mask: Tensor) -> Tensor:
    found = mask.nonzero()
    _bound(found.shape[0])
    return found


def as_size(value: Tensor) -> Any:
    """An int64 scalar as a data-dependent size, raised to 2 if it is less."""
    size = value.clamp(min=2).item()
    _bound(size)
    return size


def _bound(size: Any) -> None:
    """Steer tracing past its special cases for 0 and 1, and past overflow. No check reaches the graph."""
    torch._check(size >= 2)
    torch._check(size <= 2**31)

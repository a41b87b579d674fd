"""NMS and indexing, each as the few standard ONNX operators that it needs. These run only when traced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rpnkit.export.ranking import ABSENT

_ABSENT_PRIORITY = 0.5  # below every rank's, and above TensorRT's default floor of 0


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


def inverse_permutation(order: Tensor) -> Tensor:
    """Where each of 0 to n - 1 stands in `order` [n]."""
    return order.scatter(0, order, torch.arange(order.shape[0]))


def non_max_suppression(boxes: Tensor, scores: Tensor, threshold: float, cap: int, ordered: bool = False) -> Tensor:
    """`scores` [B, n], absent where `boxes` [B, n, 4] lose to NMS within their row, or come after `cap` winners.

    If the rows are `ordered`, the operator is given their ranks, so that no backend meets a tie.
    """
    if ordered:
        return _keep_selected(boxes, scores, _by_rank(scores), threshold, cap, floor=(_ABSENT_PRIORITY + 1) / 2)
    return _keep_selected(boxes, scores, scores, threshold, cap, floor=ABSENT)


def non_max_suppression_on_gpu(boxes: Tensor, scores: Tensor, threshold: float, cap: int) -> Tensor:
    """`non_max_suppression` of ordered rows, in which the absent boxes take part, after all the real ones.

    So TensorRT never scatters by an empty selection, and the CUDA provider does not wait to count the real boxes.
    """
    return _keep_selected(boxes, scores, _by_rank(scores), threshold, cap, floor=None)


def _by_rank(scores: Tensor) -> Tensor:
    """Priorities from n down to 1 along each row of `scores` [B, n]."""
    count = scores.shape[1]
    return torch.where(scores > ABSENT, (count - torch.arange(count)).float(), _ABSENT_PRIORITY)


def _keep_selected(
    boxes: Tensor, scores: Tensor, priority: Tensor, threshold: float, cap: int, floor: float | None
) -> Tensor:
    """The operator takes the boxes whose `priority` is above `floor`, highest first."""
    settings = [torch.tensor([value]) for value in (cap, threshold, floor) if value is not None]
    selected = torch.onnx.ops.symbolic(
        "NonMaxSuppression",
        [boxes, priority.unsqueeze(1), *settings],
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

"""What the sections share: their options, their inputs, and the form of a check."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from rpnkit.errors import RequirementError
from rpnkit.plugins.toolkit import find_toolkit
from support.cases import SAMPLE, Case, read_case

BASE_SIZE = (800, 1344)

Check = tuple[str, Callable[[], dict[str, Any] | None]]  # a name, and a call that raises or returns its figures


class NotRun(Exception):
    """Why this machine cannot do a check."""


@dataclass(frozen=True)
class Options:
    dry_run: bool
    heads: str | None
    folder: str  # for files that the sections share

    @property
    def device(self) -> str:
        return "cpu" if self.dry_run else "cuda"


def needs(*modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise NotRun(f"it needs {' and '.join(missing)}")


def needs_torch_on_cuda(options: Options) -> None:
    if not options.dry_run and not torch.cuda.is_available():
        raise NotRun(f"torch {torch.__version__} cannot use this GPU; `rpnkit doctor` says why")


def needs_lowering(lowering: str, options: Options) -> None:
    if options.dry_run:
        return needs(*([] if lowering == "plain" else ["triton"]))
    try:
        reason = find_toolkit().refusal(lowering)
    except RequirementError as error:
        reason = str(error)
    if reason:
        raise NotRun(reason)


def base_case(options: Options) -> Case:
    """`options.heads`, or else the bundled sample's real head outputs, tiled to fill 800x1344."""
    return read_case(options.heads) if options.heads else resized(read_case(SAMPLE), BASE_SIZE)


def resized(case: Case, size: tuple[int, int]) -> Case:
    """`case`, tiled or cropped to images of `size`."""

    def fill(head: torch.Tensor, stride: int) -> torch.Tensor:
        rows, columns = (torch.arange(-(-side // stride)) % had for side, had in zip(size, head.shape[2:], strict=True))
        return head[:, :, rows[:, None], columns].contiguous()

    objectness, deltas = (list(map(fill, heads, case.spec.strides)) for heads in (case.objectness, case.deltas))
    return Case(case.spec, objectness, deltas, torch.tensor([size] * len(case.image_sizes), dtype=torch.int32))


def batched(case: Case, batch: int) -> Case:
    """The first image of `case`, `batch` times."""
    first = torch.zeros(batch, dtype=torch.int64)
    return Case(
        case.spec, [t[first] for t in case.objectness], [t[first] for t in case.deltas], case.image_sizes[first]
    )


def capture(call: Callable[[], Any], options: Options) -> tuple[Callable[[], None], Any]:
    """`call`, which has run before, as a CUDA graph: what replays it, and the tensors that each replay fills."""
    if options.dry_run:
        outputs = call()
        return lambda: torch._foreach_copy_(tree_leaves(outputs), tree_leaves(call())), outputs
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = call()
    return graph.replay, outputs

"""What the sections are asked to do, and the head outputs that they share."""

from dataclasses import dataclass
from pathlib import Path

import torch

from tests.cases import SAMPLE, Case, read_case

BASE_SIZE = (800, 1344)


@dataclass(frozen=True)
class Options:
    dry_run: bool
    heads: Path | None

    @property
    def device(self) -> str:
        return "cpu" if self.dry_run else "cuda"


def base_case(options: Options) -> Case:
    """`options.heads`, or else the bundled sample's real head outputs, tiled to fill 800x1344."""
    return read_case(options.heads) if options.heads else resized(read_case(SAMPLE), BASE_SIZE)


def resized(case: Case, size: tuple[int, int], batch: int = 1) -> Case:
    """The first image of `case`, tiled or cropped to `size`, `batch` times."""

    def fill(head: torch.Tensor, stride: int) -> torch.Tensor:
        rows, columns = (torch.arange(-(-side // stride)) % had for side, had in zip(size, head.shape[2:], strict=True))
        return head[:1, :, rows[:, None], columns].repeat(batch, 1, 1, 1)

    objectness, deltas = (list(map(fill, heads, case.spec.strides)) for heads in (case.objectness, case.deltas))
    return Case(case.spec, objectness, deltas, torch.tensor([size] * batch, dtype=torch.int32))

"""What `verify` finds, as it is stored in the JSON report. docs/reports.md describes each key."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from rpnkit.spec.record import Record

Box = tuple[float, float, float, float]
Excuse = Literal["tie", "rounding", "threshold", "cap", "follows", "drift"]

EXCUSES: dict[Excuse, str] = {
    "tie": "equal scores",
    "rounding": "an IoU at the NMS threshold",
    "threshold": "a score at the score threshold",
    "cap": "a score at the last place",
    "follows": "following from another excused box",
    "drift": "within the allowance for drift",
}


def describe(box: Iterable[float], score: float) -> str:
    return f"({', '.join(f'{corner:.3f}' for corner in box)}) with score {score:.6f}"


class Tolerance(Record):
    """A corner may be off by `box_px` plus `box_share` of the box's longer side."""

    name: str
    box_px: float
    score: float
    box_share: float = 0.0
    mask: float = 0.0
    iou: float = 0.0  # how near the NMS threshold an IoU may fall on either side of it
    network: float = 0.0  # of a network's outputs, as a share of the largest
    allowance: float = 0.0  # the share of boxes that may differ with no cause visible in the outputs


class Difference(Record):
    """A box that only the reference has (missing), only the model has (extra), or that both have, unequally."""

    kind: Literal["missing", "extra", "changed", "reordered", "fault"]
    reason: str
    excuse: Excuse | None = None
    row: int | None = None  # in the model's output if extra, otherwise in the reference's
    box: Box | None = None
    score: float | None = None
    label: int | None = None

    @property
    def sentence(self) -> str:
        if self.box is None or self.score is None:
            return self.reason
        side = "The model's" if self.kind == "extra" else "The reference's"
        label = f", label {self.label}" if self.label else ""
        return f"{side} row {self.row}, {describe(self.box, self.score)}{label}, is {self.kind}. {self.reason}"


class ImageParity(Record):
    name: str
    expected: int
    found: int
    matched: int = 0
    box_error: float = 0.0  # the largest over the matched boxes, like the next two
    score_error: float = 0.0
    mask_error: float = 0.0
    differences: tuple[Difference, ...] = ()
    stage: str | None = None  # where a post-processor's output first breaks the contract

    @property
    def failures(self) -> list[Difference]:
        return [difference for difference in self.differences if difference.excuse is None]

    @property
    def badness(self) -> tuple[int, int, int]:
        return len(self.failures), len(self.differences), self.expected


class StageCheck(Record):
    name: str
    status: Literal["agrees", "diverges", "not run"]
    error: float | None = None
    tolerance: float | None = None
    unit: str = ""
    detail: str = ""


class Picture(Record):
    """An image for the HTML report, with both sides' boxes in its `width` x `height` pixels."""

    image: ImageParity
    caption: str  # what the background is, if not the photo
    jpeg: bytes
    width: int
    height: int
    expected: tuple[Box, ...]
    found: tuple[Box, ...]


class Parity(Record):
    passed: bool
    verdict: str
    reference: str
    tolerance: Tolerance
    first_divergence: str | None
    stages: tuple[StageCheck, ...]
    spec_differences: tuple[str, ...]
    notes: tuple[str, ...]
    expected: int
    matched: int
    excused: dict[Excuse, int]
    failures: int
    images: tuple[ImageParity, ...]
    pictures: tuple[Picture, ...] = Field(default=(), exclude=True)

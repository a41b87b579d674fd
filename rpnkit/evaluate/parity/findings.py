"""What `verify` finds, as it is stored in the JSON report. docs/parity.md describes each key."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from rpnkit.spec.record import Record

Box = tuple[float, float, float, float]
Excuse = Literal["tie", "rounding", "threshold", "cap", "follows", "drift", "allowance"]

EXCUSES: dict[Excuse, str] = {
    "tie": "equal scores",
    "rounding": "an IoU at the NMS threshold",
    "threshold": "a score at the score threshold",
    "cap": "a score at the last place",
    "follows": "following from another excused box",
    "drift": "the networks' drift, since every stage agrees on that image",
    "allowance": "no cause seen, within the allowance",
}
_SHOWN_IMAGES, _SHOWN_DIFFERENCES = 5, 3  # in the terminal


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
    allowance: float = 0.0  # the share of boxes that may differ with no cause seen
    drift: float = 0.0  # the share that may, together with those that the stages show to be drift
    lost: float = 0.0  # and the share that may be whole confident objects, with no cause seen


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
    lost: int = 0  # confident objects that one side lacks, with no cause seen
    unlisted: int = 0  # further differences, which are in the totals only
    stage: str | None = None  # where a post-processor's output first breaks the contract

    @property
    def failures(self) -> list[Difference]:
        return [difference for difference in self.differences if difference.excuse is None]

    @property
    def unexplained(self) -> int:
        return sum(difference.excuse in (None, "allowance") for difference in self.differences)

    @property
    def badness(self) -> tuple[int, ...]:
        return bool(self.failures), self.lost, self.unexplained, len(self.differences) + self.unlisted, self.expected


class StageCheck(Record):
    name: str
    status: Literal["agrees", "diverges", "not run"]
    error: float | None = None
    tolerance: float | None = None
    unit: str = ""
    detail: str = ""

    @property
    def line(self) -> str:
        measured = "" if self.error is None else f"{self.error:.2g} {self.unit}, of {self.tolerance:g} allowed."
        return (f"{self.name:<15}{self.status:<10}" + f"{measured} {self.detail}".strip()).strip()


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

    def summary(self) -> str:
        """For a terminal: the verdict, the stages, and the first differences on the worst images."""
        lines = [f"{'PASS' if self.passed else 'FAIL'}: {self.verdict}", f"Reference: {self.reference}."]
        box, score = (max(getattr(image, key) for image in self.images) for key in ("box_error", "score_error"))
        if self.matched:
            lines.append(f"Matched boxes are within {box:.2g} px and {score:.2g} in score ({self.tolerance.name}).")
        if self.first_divergence:
            lines.append(f"First stage that diverges: {self.first_divergence}.")
        lines += [f"  {stage.line}" for stage in self.stages]
        lines += [*self.spec_differences, *self.notes]
        lines += [f"Excused, {count:,}: {EXCUSES[excuse]}." for excuse, count in self.excused.items()]
        differing = sorted((image for image in self.images if image.differences), key=lambda i: i.badness, reverse=True)
        for image in differing[:_SHOWN_IMAGES]:
            count = len(image.differences) + image.unlisted
            lines.append(f"{image.name}: {image.matched:,} of {image.expected:,} boxes match; {count:,} difference(s)")
            for difference in image.differences[:_SHOWN_DIFFERENCES]:
                lines.append(f"  {'excused: ' if difference.excuse else ''}{difference.sentence}")
        if differing[_SHOWN_IMAGES:]:
            lines.append(f"{len(differing) - _SHOWN_IMAGES:,} more image(s) have differences; --json lists them.")
        return "\n".join(lines)

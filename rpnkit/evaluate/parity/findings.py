"""What `verify` finds, as it is stored in the JSON report. docs/parity.md describes each key."""

from collections.abc import Iterable, Mapping
from typing import Literal

from pydantic import Field

from rpnkit.spec.record import Record

Box = tuple[float, float, float, float]
Kind = Literal["missing", "extra", "changed", "reordered", "fault"]
Excuse = Literal["witness", "harmless", "tie", "rounding", "follows", "lossy", "threshold", "cap", "drift", "allowance"]

EXCUSES: dict[Excuse, str] = {
    "witness": "a near miss of the reference shows that rounding can do it",
    "harmless": "no witness, but too slight and too rare to do harm",
    "tie": "equal scores",
    "rounding": "an IoU at the NMS threshold",
    "follows": "following from another excused box",
    "lossy": "within the loss that was measured when the model was quantised",
    # Only reports of version 1 have the rest.
    "threshold": "a score at the score threshold",
    "cap": "a score at the last place",
    "drift": "the networks' drift, since every stage agrees on that image",
    "allowance": "no cause seen, within the allowance",
}
_SHOWN_IMAGES, _SHOWN_DIFFERENCES = 5, 3  # in the terminal


def describe(box: Iterable[float], score: float) -> str:
    return f"({', '.join(f'{corner:.3f}' for corner in box)}) with score {score:.6f}"


def assumption_clause(assumed: Mapping[str, str]) -> str:
    """What must follow a PASS against a reference some of whose settings were assumed."""
    settings = ", ".join(f"{key}={value}" for key, value in assumed.items())
    return f"This PASS holds only for the assumed settings: {settings}."


class Tolerance(Record):
    """How far rounding may move a result."""

    name: str
    box_px: float  # a corner may be off by this, plus `box_share` of the box's longer side
    box_share: float = 0.0
    score: float  # a score s may be off by this, plus `logit` * s * (1 - s)
    logit: float = 0.0
    mask: float = 0.0  # in any one probability
    mask_mean: float = 0.0  # on average over one mask
    iou: float = 0.0  # how near the NMS threshold an IoU may fall on either side of it
    objectness: float = 0.0  # how near two anchors' logits must be to change places
    network: float = 0.0  # of a network's outputs, as a share of the largest
    allowance: float = 0.0  # the harm of the differences with no witness, as a share of the reference's summed scores
    drift: float = 0.0  # only reports of version 1 use this and the next
    lost: float = 0.0


class Difference(Record):
    """A box that only the reference has (missing), only the model has (extra), or that both have, unequally."""

    kind: Kind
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
    harm: float = 0.0  # of the differences that have no witness
    lost: int = 0  # confident boxes with neither a witness nor a close replacement
    unlisted: int = 0  # further differences, which are in the totals only
    stage: str | None = None  # where a post-processor's output first breaks the contract

    @property
    def failures(self) -> list[Difference]:
        return [difference for difference in self.differences if difference.excuse is None]

    @property
    def badness(self) -> tuple[float, ...]:
        """A box that goes with nothing in its place counts even with a witness, so that its image is diagnosed."""
        scores_of = {
            kind: sum(difference.score or 0 for difference in self.differences if difference.kind == kind)
            for kind in ("missing", "extra")
        }
        unreplaced = abs(scores_of["missing"] - scores_of["extra"])
        return bool(self.failures), self.harm + unreplaced, len(self.differences) + self.unlisted, self.expected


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
        return (f"{self.name:<18}{self.status:<10}" + f"{measured} {self.detail}".strip()).strip()


class Rerun(Record):
    """The first images again, at another batch size or through other bodies."""

    batch: int
    bodies: str | None = None  # the target whose bodies ran, on the CPU, if those are not the device's own
    passed: bool
    verdict: str
    failing: tuple[ImageParity, ...] = ()

    @property
    def heading(self) -> str:
        return f"At batch {self.batch}" + (f", in the file's own {self.bodies} bodies" if self.bodies else "")


class DrawnBox(Record):
    box: Box
    score: float
    label: int


class Picture(Record):
    """An image for the HTML report, with both sides' boxes in its `width` x `height` pixels."""

    image: ImageParity
    caption: str  # what the background is, if not the photo
    jpeg: bytes
    width: int
    height: int
    expected: tuple[DrawnBox, ...]
    found: tuple[DrawnBox, ...]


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
    failures: int  # the differences with no excuse, and the `faults`
    images: tuple[ImageParity, ...]
    kinds: dict[Kind, int] = Field(default_factory=dict)  # how many differences there are of each
    faults: tuple[str, ...] = ()  # what fails besides those differences, such as a bias or a rerun
    assumed: dict[str, str] = Field(default_factory=dict)  # by the reference, so that the check cannot test them
    batch_sizes: tuple[int, ...] = ()
    reruns: tuple[Rerun, ...] = ()
    pictures: tuple[Picture, ...] = Field(default=(), exclude=True)

    @property
    def lossy(self) -> bool:
        """Whether the model is quantised, so that `expected` and `matched` count only confident objects."""
        return self.tolerance.name == "lossy"

    @property
    def found(self) -> int:
        return sum(image.found for image in self.images)

    def summary(self) -> str:
        """For a terminal: the verdict, the stages, and the first differences on the worst images."""
        lines = [f"{'PASS' if self.passed else 'FAIL'}: {self.verdict}", f"Reference: {self.reference}."]
        if self.matched and not self.lossy:  # a lossy model's boxes are only counted
            box_error = max(image.box_error for image in self.images)
            score_error = max(image.score_error for image in self.images)
            errors = f"{box_error:.2g} px and {score_error:.2g} in score"
            lines.append(f"Matched boxes are within {errors} ({self.tolerance.name}).")
        if self.first_divergence:
            lines.append(f"First stage that diverges: {self.first_divergence}.")
        lines += [f"  {stage.line}" for stage in self.stages]
        lines += [f"{rerun.heading}: {rerun.verdict}" for rerun in self.reruns]
        lines += [*self.spec_differences, *self.notes]
        lines += [f"Excused, {count:,}: {EXCUSES[excuse]}." for excuse, count in self.excused.items()]
        differing = [image for image in self.images if image.differences]
        if not any(image.failures for image in differing):  # otherwise the reruns only repeat those
            differing += {image.name: image for rerun in self.reruns for image in rerun.failing}.values()
        differing.sort(key=lambda image: image.badness, reverse=True)
        for image in differing[:_SHOWN_IMAGES]:
            count = len(image.differences) + image.unlisted
            lines.append(f"{image.name}: {image.matched:,} of {image.expected:,} boxes match; {count:,} difference(s)")
            for difference in image.differences[:_SHOWN_DIFFERENCES]:
                lines.append(f"  {'excused: ' if difference.excuse else ''}{difference.sentence}")
        if differing[_SHOWN_IMAGES:]:
            lines.append(f"{len(differing) - _SHOWN_IMAGES:,} more image(s) have differences; --json lists them.")
        if self.passed and self.assumed:
            lines.append(assumption_clause(self.assumed))
        return "\n".join(lines)

"""What `eval` finds, as it is stored, and the rule for a drop. docs/reports.md describes each key."""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from rpnkit.spec.record import Number, Record, versions_up_to

MAX_DROP = 0.001
FEWEST_PHOTOS = 10  # with fewer, resampling understates the noise
Metrics = dict[str, Number | None]  # from 0 to 1; None where the annotations have no object of that size
DropStatus = Literal["holds", "fell", "too few photos"]

# Of each task, the metrics that `max_drop` applies to.
JUDGED = {"bbox": ("AP",), "segm": ("AP",), "keypoints": ("AP",), "proposals": ("AR@100", "AR@300", "AR@1000")}
_TAIL = 0.01  # the share of the resamples in which a real drop may vanish; small, since several metrics are judged
_STORED_ERROR = 2e-6  # moves are stored to six places, and a drop that one photo makes equals its own noise
# The most that noise may excuse, as a share of the earlier value. On two dozen photos it could cover a halved AP.
_MOST_NOISE = 1 / 3
_MOST_UNPAIRED_NOISE = 0.1  # against a report of format 1, with no resamples: one side's alone overstate the noise


class Accuracy(Record):
    bbox: Metrics | None = None
    segm: Metrics | None = None
    keypoints: Metrics | None = None
    proposals: Metrics | None = None
    # For each judged metric, such as "bbox AP": how far it moves on each resample of the photos.
    resampled: dict[str, list[Number]] = Field(default_factory=dict, repr=False)

    def judged(self) -> dict[str, float]:
        named = ((f"{task} {name}", (getattr(self, task) or {}).get(name)) for task in JUDGED for name in JUDGED[task])
        return {name: value for name, value in named if value is not None}


class Drop(Record):
    """One metric, against the original's or a baseline's."""

    metric: str
    before: float
    now: float
    noise: float  # the drop that the choice of photos excuses
    status: DropStatus

    @property
    def sentence(self) -> str:
        return (
            f"{self.metric} fell by {self.before - self.now:.4f}, from {self.before:.4f} to {self.now:.4f}, "
            f"and resampling the photos excuses {self.noise:.4f}"
        )


def find_drops(before: Accuracy, now: Accuracy, max_drop: float) -> Iterator[Drop]:
    """Each judged metric that both have."""
    earlier = before.judged()
    for metric, value in now.judged().items():
        if metric in earlier:
            drop, noise = earlier[metric] - value, max(_noise(before, now, metric), 0.0)
            is_real = drop > noise + _STORED_ERROR
            status: DropStatus = "holds" if drop <= max_drop else "fell" if is_real else "too few photos"
            yield Drop(metric=metric, before=earlier[metric], now=value, noise=round(noise, 6), status=status)


def _noise(before: Accuracy, now: Accuracy, metric: str) -> float:
    """The drop in `metric` that the choice of photos excuses."""
    moves, earlier_moves = now.resampled[metric], before.resampled.get(metric, ())
    is_paired = len(earlier_moves) == len(moves)
    noise = float(np.quantile(np.subtract(moves, earlier_moves) if is_paired else moves, 1 - _TAIL))
    return min(noise, before.judged()[metric] * (_MOST_NOISE if is_paired else _MOST_UNPAIRED_NOISE))


def drop_verdict(drops: Sequence[Drop], against: str, photos: int, max_drop: float) -> str:
    """`against` names the other side, such as "the reference"."""
    limit = f"--max-drop is {max_drop:g}"
    too_few = f"There are too few photos ({photos:,}) to tell"
    if fallen := [drop.sentence for drop in drops if drop.status == "fell"]:
        fell = f"Accuracy did not hold against {against}: {'; '.join(fallen)} ({limit})."
        return f"{fell} {too_few} whether it falls on others." if photos < FEWEST_PHOTOS else fell
    if unclear := [drop.sentence for drop in drops if drop.status == "too few photos"]:
        return f"{too_few} whether accuracy held against {against}: {'; '.join(unclear)} ({limit})."
    held = f"Accuracy held against {against} ({limit})."
    if all(drop.before <= max_drop for drop in drops):
        advice = "Check the limit, the weights and the classes."
        return f"{held} That proves nothing, as {against} scores no more than that. {advice}"
    if photos < FEWEST_PHOTOS:
        return f"{held} {too_few} whether it holds on others."
    if (noise := max((drop.noise for drop in drops), default=0)) > max_drop:
        return f"{held} {too_few} a drop under {noise:.4f} from noise."
    return held


class AccuracyReport(Accuracy):
    title: ClassVar[str] = "accuracy report"

    format_version: Annotated[int, versions_up_to(2)] = 2
    images: int
    annotations_digest: str | None = None  # of the photos' names and objects, which format 1 does not record
    reference: Accuracy | None = None
    drops: tuple[Drop, ...] = ()
    max_drop: float
    passed: bool = True  # with no reference there is nothing to fail
    verdict: str = ""  # and no verdict
    notes: tuple[str, ...] = ()

    def rows(self) -> list[tuple[str, str, float, float | None, float | None]]:
        """(task, metric, value, the reference's value, the first less the second) for each metric that has one."""
        rows = []
        for task in JUDGED:
            reference_metrics = getattr(self.reference, task, None) or {}
            for metric, value in (getattr(self, task) or {}).items():
                if value is not None:
                    other = reference_metrics.get(metric)
                    rows.append((task, metric, value, other, None if other is None else value - other))
        return rows

    def summary(self) -> str:
        lines = [f"{f'{self.images} photos':<18}{'model':>8}" + ("  reference  difference" if self.reference else "")]
        for task, metric, value, other, change in self.rows():
            compared = "" if other is None else f"{other:11.4f}{change:+12.4f}"
            lines.append(f"{task:<10}{metric:<8}{value:8.4f}{compared}")
        lines += self.notes
        if self.reference:
            lines.append(f"{'PASS' if self.passed else 'FAIL'}: {self.verdict}")
        return "\n".join(lines)

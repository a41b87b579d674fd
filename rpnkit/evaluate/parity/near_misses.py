"""The rows that the reference nearly returned, and how sure it is of each. They are the witnesses of rounding."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.findings import Tolerance
from rpnkit.evaluate.parity.matching import Rows, overlaps
from rpnkit.spec import ModelSpec


class Standing(IntEnum):
    """Whether a row reaches the model's last NMS. fp16 stands for TF32 too."""

    NEVER = -1
    POSSIBLE_AT_FP16 = 0
    POSSIBLE = 1
    CERTAIN_AT_FP32 = 2
    CERTAIN = 3


@dataclass(frozen=True)
class NearMisses:
    """Every row that rounding could put in one image's output, the reference's own among them.

    On a flat image so many anchors tie that only some can be kept. Their rows are marked in `repeats`, and stand for
    the same result at any other place. Only the first rows, which are the likeliest, have
    `extras`, which are costly to compute.
    """

    rows: Rows
    standing: Array  # [n]
    repeats: Array  # [n] bool
    extras: Mapping[str, Array]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "NearMisses":
        extras = dict(arrays)
        rows = Rows(extras.pop("boxes"), extras.pop("scores"), extras.pop("labels"))
        return cls(rows, extras.pop("standing"), extras.pop("repeats"), extras)

    def arrays(self) -> dict[str, Array]:
        return {**self.rows.arrays(), "standing": self.standing, "repeats": self.repeats, **self.extras}

    def possible(self, tolerance: Tolerance) -> Array:
        return self.standing >= (Standing.POSSIBLE if tolerance.name == "fp32" else Standing.POSSIBLE_AT_FP16)

    def certain(self, tolerance: Tolerance) -> Array:
        return self.standing >= (Standing.CERTAIN_AT_FP32 if tolerance.name == "fp32" else Standing.CERTAIN)


@dataclass(frozen=True)
class Selection:
    """The rules by which a stage chooses its boxes."""

    score_thresh: float
    nms_thresh: float
    cap: int
    iou_offset: float
    by_label: bool  # otherwise NMS is by level, which the outputs do not show

    @classmethod
    def of(cls, spec: ModelSpec) -> "Selection":
        """Those of a model's last stage."""
        if last := spec.detections:
            return cls(last.score_thresh, last.iou_threshold, last.max_detections, last.iou_offset, True)
        first = spec.proposals
        return cls(first.score_thresh, first.iou_threshold or 1.0, first.output_size, first.rules.iou_offset, False)


@dataclass(frozen=True)
class Contest:
    """The candidates of an NMS, best first, whose scores rounding may move by up to `slack` against each other."""

    boxes: Array  # [n, 4]
    scores: Array  # [n]
    slack: Array  # [n]
    groups: Array  # [n]: only boxes of one group suppress each other

    def survivors(self, possible: Array, certain: Array, rules: Selection, iou_slack: float) -> tuple[Array, Array]:
        """Which may and which must come out of NMS and the cap, given which may and which must go in."""
        possible, certain = possible.copy(), certain & possible
        members = {group: np.flatnonzero((self.groups == group) & possible) for group in np.unique(self.groups)}
        corners = {group: self.boxes[indices].T.copy() for group, indices in members.items()}
        kept = 0
        for index in np.flatnonzero(certain):
            if kept > rules.cap:
                certain[index:] = False
                break
            if not possible[index]:
                continue
            box, (left, top, right, bottom) = self.boxes[index], corners[self.groups[index]]
            touching = (left < box[2] + 1) & (right > box[0] - 1) & (top < box[3] + 1) & (bottom > box[1] - 1)
            others = members[self.groups[index]][touching]
            others = others[possible[others] & (others != index)]
            iou, _ = overlaps(box, self.boxes[others], rules.iou_offset)
            may_come_first = self.scores[others] >= self.scores[index] - self.slack[index]
            if (may_come_first & (iou > rules.nms_thresh - iou_slack)).any():
                certain[index] = False
            else:
                kept += 1
                suppressed = others[iou > rules.nms_thresh + iou_slack]
                possible[suppressed] = certain[suppressed] = False
        return self.capped(possible, certain, rules.cap)

    def capped(self, possible: Array, certain: Array, cap: int) -> tuple[Array, Array]:
        """Which may and which must be among the best `cap`."""
        surely_ahead = np.searchsorted(-self.scores[certain], -(self.scores + self.slack), "left")
        perhaps_ahead_or_itself = np.searchsorted(-self.scores[possible], -(self.scores - self.slack), "right")
        return possible & (surely_ahead < cap), certain & (perhaps_ahead_or_itself <= cap)

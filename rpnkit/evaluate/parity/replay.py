"""Is there a run of NMS and the merge that gives exactly this output?

The replay walks the reference's candidates, best first. The contract leaves two choices open: which side of the
threshold an IoU within rounding of it falls on, and, if the backend does not keep the tie order, the order of equal
logits. At those it follows the output, and everywhere else the output must follow it. So whatever comes of an open
choice is accepted, however long the chain, and nothing else is.
"""

from dataclasses import dataclass, field

import numpy as np

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.findings import describe
from rpnkit.evaluate.parity.matching import Rows, overlaps
from rpnkit.evaluate.parity.tolerances import CONTRACT, box_limits
from rpnkit.spec import ProposalSpec


@dataclass(frozen=True)
class Candidates:
    """What goes into NMS for one image, in the contract's order, with the boxes that tie with a level's K-th."""

    boxes: Array  # [n, 4]
    logits: Array  # [n]
    levels: Array  # [n]
    reserve: Array  # [n] bool: left out of the top K by the tie order alone
    cut_logits: Array  # [L]: each level's K-th logit
    cut_places: Array  # [L]: how many of the anchors with that logit fit in the top K
    cut_spares: Array  # [L]: and how many do not

    @property
    def scores(self) -> Array:
        return 0.5 + 0.5 * np.tanh(self.logits.astype(np.float64) / 2)


@dataclass
class Replay:
    """The state of the walk. After `run`, `kept` is the candidate behind each row of the output."""

    spec: ProposalSpec
    candidates: Candidates
    output: Rows
    any_tie_order: bool
    kept: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        count = len(self.candidates.logits)
        self.scores = self.candidates.scores
        self.limits = box_limits(self.output.boxes, CONTRACT)
        self.members = [np.flatnonzero(self.candidates.levels == level) for level in range(self.spec.levels)]
        self.corners = [self.candidates.boxes[members].T.copy() for members in self.members]
        self.room = np.full(self.spec.levels, self.spec.level_cap)
        self.waiting = ~self.candidates.reserve | self.any_tie_order
        self.suppressed, self.may_be_suppressed = np.zeros(count, bool), np.zeros(count, bool)
        self.rival, self.rival_iou = np.full(count, -1), np.zeros(count)  # the kept box that overlaps each one most
        self.tolerated = 0.0  # the largest IoU between two kept boxes

    def run(self) -> tuple[str, str] | None:
        """None if the output is valid, or else the stage at fault and the first thing that it got wrong."""
        logits = self.candidates.logits
        order = np.flatnonzero(self.waiting)
        if self.any_tie_order:
            turns = np.split(order, np.flatnonzero(logits[order][1:] != logits[order][:-1]) + 1)
        else:
            turns = list(order[:, None])
        for turn in turns:
            if len(self.kept) == self.spec.output_size:
                break
            if not self.suppressed[turn].all() and (absent := self._take_turn(turn)) is not None:
                return self._blame(absent)
        return self._blame(None) if len(self.kept) < len(self.output) else None

    def _take_turn(self, turn: Array) -> int | None:
        """Keep those of `turn`, which have one logit, that come next in the output. Returns one that is overdue."""
        table = self.candidates
        at_cut = table.cut_logits == table.logits[turn[0]]
        places = np.where(at_cut, table.cut_places, len(turn))
        # On a blank image every anchor has the same logit. Their left edges narrow the search for each output row.
        lefts = table.boxes[turn, 0]

        def free(among: Array) -> Array:
            of = table.levels[among]
            return among[self.waiting[among] & ~self.suppressed[among] & (self.room[of] > 0) & (places[of] > 0)]

        while (row := len(self.kept)) < min(len(self.output), self.spec.output_size):
            near = turn[np.abs(lefts - self.output.boxes[row, 0]) <= self.limits[row]]
            if not len(same := self._same_as_next_row(free(near))):
                break
            self._keep(int(same[0]))
            places[table.levels[same[0]]] -= 1
        if len(self.kept) == self.spec.output_size:
            return None
        due = free(turn[~self.may_be_suppressed[turn]])
        spares = np.where(at_cut & self.any_tie_order, table.cut_spares, 0)
        overdue = np.bincount(table.levels[due], minlength=len(spares)) > spares
        due = due[overdue[table.levels[due]]]
        return int(due[0]) if len(due) else None

    def _same_as_next_row(self, among: Array) -> Array:
        row = len(self.kept)
        if row == len(self.output):
            return among[:0]
        among = among[np.abs(self.scores[among] - self.output.scores[row]) <= CONTRACT.score]
        return among[np.abs(self.candidates.boxes[among] - self.output.boxes[row]).max(1) <= self.limits[row]]

    def _keep(self, index: int) -> None:
        table, threshold = self.candidates, self.spec.iou_threshold
        self.kept.append(index)
        self.waiting[index] = False
        self.room[table.levels[index]] -= 1
        self.tolerated = max(self.tolerated, self.rival_iou[index])
        if threshold is None:
            return
        (left, top, right, bottom), box = self.corners[table.levels[index]], table.boxes[index]
        touching = (left < box[2] + 1) & (right > box[0] - 1) & (top < box[3] + 1) & (bottom > box[1] - 1)
        others = self.members[table.levels[index]][touching]
        others = others[self.waiting[others] & ~self.suppressed[others]]
        others = others[table.logits[others] <= table.logits[index]]
        iou, slack = overlaps(table.boxes[index], table.boxes[others], self.spec.rules.iou_offset)
        self.suppressed[others] = iou > threshold + slack
        self.may_be_suppressed[others] |= iou > threshold - slack
        closer = iou > self.rival_iou[others]
        self.rival[others[closer]], self.rival_iou[others[closer]] = index, iou[closer]

    def _blame(self, absent: int | None) -> tuple[str, str]:
        """Explain why the output's next row is not `absent`."""
        row = len(self.kept)
        if row < len(self.output) and (fault := self._fault_of_row(row, absent)):
            return fault
        assert absent is not None
        table, level = self.candidates, self.candidates.levels[absent]
        rank = int(np.searchsorted(self.members[level], absent))
        wanted = describe(table.boxes[absent], self.scores[absent])
        due = f"Row {row} should be {wanted}, candidate {rank} of level {level}"
        if row == len(self.output):
            return "merge", f"{due}, but the output ends there. Is a cap or the top-k lower?"
        if self._comes_later(absent):
            return "merge", f"{due}, which comes later in the output."
        if not any(map(self._comes_later, self.members[level][rank + 1 :])):
            return "candidates", f"{due}. The output has no more of that level. Is a top-k or a cap lower?"
        if self.rival_iou[absent] > self.tolerated:
            return "suppression", (
                f"{due}. It is absent, though its IoU with row {self.kept.index(self.rival[absent])} is "
                f"{self.rival_iou[absent]:.6f} and the threshold is {self.spec.nms_thresh:g}."
            )
        return "candidates", f"{due}. It is absent, and no kept box suppresses it. Check min_size and the size test."

    def _fault_of_row(self, row: int, absent: int | None) -> tuple[str, str] | None:
        """What is wrong with that row itself, if it is not just a later candidate."""
        table, box, score = self.candidates, self.output.boxes[row], self.output.scores[row]
        given = f"Row {row} is {describe(box, score)}"
        same = self._same_as_next_row(np.flatnonzero(~table.reserve | self.any_tie_order))
        if not len(same):
            if absent is not None and abs(self.scores[absent] - score) <= CONTRACT.score:
                error = np.abs(table.boxes[absent] - box).max()
                return "candidates", (
                    f"{given}, {error:.4g} px from {describe(table.boxes[absent], score)}. "
                    "Check that the anchors, box weights and pixel convention match the reference's."
                )
            return "candidates", f"{given}, which is not among the reference's candidates."
        if not len(same := same[self.waiting[same]]):
            return "suppression", f"{given}, which repeats an earlier row."
        if self.suppressed[same].all():
            return "suppression", (
                f"{given}. It is kept, though its IoU with row {self.kept.index(self.rival[same[0]])} is "
                f"{self.rival_iou[same[0]]:.6f} and the threshold is {self.spec.nms_thresh:g}."
            )
        if absent is None:
            return "merge", f"{given}, but the reference's caps end the output at {row} rows."
        return None

    def _comes_later(self, index: int) -> bool:
        is_same = np.abs(self.output.boxes - self.candidates.boxes[index]).max(1) <= self.limits
        return bool(is_same[len(self.kept) :].any())

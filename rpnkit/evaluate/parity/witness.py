"""The rule for a model with networks, whose rounding moves every box and score a little.

Rounding can make the model choose another of the reference's own near misses, and nothing else. So a box that only
one side has must be a near miss, and the other side must have had a reason to leave it out. A difference with no such
witness is weighed by its harm.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.findings import Difference, Excuse, ImageParity, Tolerance
from rpnkit.evaluate.parity.matching import Rows, distances, overlaps, summarise, unequal_extra, unpaired
from rpnkit.evaluate.parity.near_misses import NearMisses, Selection
from rpnkit.evaluate.parity.tolerances import box_limits, score_limits

CONFIDENT = 0.5  # from this score on, a box may move a little but never vanish or change
_CLOSE_IOU, _CLOSE_SCORE, _CLOSE_MASK = 0.7, 0.1, 0.05  # what "a little" is; the last is a mean over the mask
_LEAST_HARM = 0.05  # so that hundreds of wrong proposals do not hide behind scores near zero
_SLIVER = 5  # times the limit on a corner: one pixel at fp16
_SAME_OBJECT = 0.5  # the IoU from which a missing box and an extra one are told as one box that changed
_SAME_PLACE = 0.9  # an IoU
_SCORE_ROUNDING = 1e-6  # backends differ by a few float32 steps in sigmoid and softmax


@dataclass(frozen=True)
class Hearing:
    """One image's two sides. A saved reference of format 1 has no `near_misses`."""

    rules: Selection
    tolerance: Tolerance
    expected: Rows
    found: Rows
    partners: Array
    near_misses: NearMisses | None

    def judge(self, name: str) -> ImageParity:
        missing, extra = unpaired(self.partners, self.found)
        faults = {row: fault for row in extra if (fault := self._broken_rule(row))}
        witnessed_extra = self._witness_extra([row for row in extra if row not in faults], missing)
        strangers = [row for row in extra if row not in witnessed_extra and row not in faults]
        witnessed_missing = self._witness_missing(missing, list(witnessed_extra), strangers)
        unwitnessed = self._weigh([row for row in missing if row not in witnessed_missing], strangers)
        differences = [
            *self._out_of_order(),
            *(self.found.difference(row, "extra", fault) for row, fault in faults.items()),
            *unwitnessed,
            *(self.expected.difference(row, "missing", why, "witness") for row, why in witnessed_missing.items()),
            *(self.found.difference(row, "extra", why, "witness") for row, why in witnessed_extra.items()),
        ]
        lost = sum(difference.excuse is None for difference in unwitnessed)
        harm = sum(map(self._harm, unwitnessed))
        return summarise(name, self.expected, self.found, self.partners, differences=differences, lost=lost, harm=harm)

    # 1. What no rounding in the networks could make the last stage return.

    def _out_of_order(self) -> list[Difference]:
        rises = np.flatnonzero(np.diff(self.found.scores) > _SCORE_ROUNDING) + 1
        reason = "The model's row {} scores more than the row before, but the best go first."
        return [Difference(kind="fault", reason=reason.format(row)) for row in rises[:1]]

    def _broken_rule(self, row: int) -> str | None:
        rules, found = self.rules, self.found
        if len(found) > rules.cap:
            return f"At most {rules.cap} boxes are due, but the model has {len(found)}."
        if found.scores[row] < rules.score_thresh - _SCORE_ROUNDING:
            return f"Its score is under the threshold, {rules.score_thresh:g}."
        others = np.flatnonzero((found.labels == found.labels[row]) & (np.arange(len(found)) != row))
        iou, slack = overlaps(found.boxes[row], found.boxes[others], rules.iou_offset)
        clashes = iou > rules.nms_thresh + slack + self.tolerance.iou
        if not rules.by_label:  # boxes of two levels may overlap, so only a repeated row is known to be wrong
            clashes &= (found.boxes[others] == found.boxes[row]).all(1) & (found.scores[others] == found.scores[row])
        return f"NMS cannot keep both it and the model's row {others[clashes][0]}." if clashes.any() else None

    # 2. Witnesses.

    def _witness_extra(self, extra: list[int], missing: list[int]) -> dict[int, str]:
        reference, reasons = _Output(self, self.expected, missing), {}
        for row in extra:
            if self.near_misses is None:
                reason = reference.may_end_before(self.found.scores[row])
            elif len(same := self._near_misses_like(self.found, row)):
                reason = reference.why_without(self.found, row) or self._doubt(same)
                reason = reason and f"It is a near miss of the reference. {reason}"
            else:
                reason = None
            if reason:
                reasons[row] = reason
        return reasons

    def _witness_missing(self, missing: list[int], witnessed_extra: list[int], strangers: list[int]) -> dict[int, str]:
        """`strangers` are the model's rows with no witness. A box with one in its place has changed, and not gone."""
        model, reasons = _Output(self, self.found, witnessed_extra), {}
        for row in missing:
            if (overlaps(self.expected.boxes[row], self.found.boxes[strangers])[0] >= _SAME_PLACE).any():
                continue
            reason = model.why_without(self.expected, row)
            if self.near_misses is not None:
                # Near misses come from our reading of the model, so only its custom code makes a row that they lack.
                if not len(same := self._near_misses_like(self.expected, row)):
                    continue
                if not reason and not self._leaves_a_gap(row, model):
                    reason = self._doubt(same)
            if reason:
                reasons[row] = reason
        return reasons

    def _near_misses_like(self, side: Rows, row: int) -> Array:
        """The near misses that are that row, or else those of a flat part that it repeats at another place."""
        table, tolerance = self.near_misses, self.tolerance
        assert table is not None
        score, box = side.scores[row], side.boxes[row]
        alike = (table.rows.labels == side.labels[row]) & table.possible(tolerance)
        alike = np.flatnonzero(alike & (np.abs(table.rows.scores - score) <= score_limits(score, tolerance)))
        same = alike[distances(side, row, table.rows, alike, tolerance) <= 1]
        if not len(same):
            moves = table.rows.boxes[alike] - box
            has_its_size = np.abs(moves[:, 2:] - moves[:, :2]).max(1) <= 2 * box_limits(box, tolerance)
            same = alike[table.repeats[alike] & has_its_size]
        with_maps = replace(table.rows, extras=table.extras)
        if len(known := same[same < min(map(len, table.extras.values()), default=0)]):
            return known[[not unequal_extra(with_maps, index, side, row, tolerance) for index in known]]
        if side is self.found and (distances(side, row, self.expected, np.s_[:], tolerance) <= 1).any():
            return same[:0]  # the reference has this very box, and only a near miss's maps could excuse other maps
        return same

    def _doubt(self, near_misses: Array) -> str | None:
        assert self.near_misses is not None
        if not len(near_misses) or self.near_misses.certain(self.tolerance)[near_misses].any():
            return None
        if self.near_misses.repeats[near_misses].any():
            return "It comes from a flat part of the image, where many anchors have the same logit."
        return "Rounding decides whether its proposal is kept."

    def _leaves_a_gap(self, row: int, model: "_Output") -> bool:
        """Whether a near miss that is certain had to take that missing row's place, and the model lacks it too."""
        assert self.near_misses is not None
        certain = self.near_misses.rows[self.near_misses.certain(self.tolerance)]
        iou, _ = overlaps(self.expected.boxes[row], certain.boxes, self.rules.iou_offset)
        heirs = (certain.labels == self.expected.labels[row]) & (iou > self.rules.nms_thresh)
        if len(self.expected) == self.rules.cap > len(self.found):
            heirs |= certain.scores < self.expected.scores.min()
        return any(not model.covers(certain, int(heir)) for heir in np.flatnonzero(heirs))

    # 3. Harm. The verdict also limits the summed harm of all that is "harmless".

    def _weigh(self, missing: list[int], extra: list[int]) -> list[Difference]:
        """A missing box and an extra one in its place are told as one that changed."""
        expected, found, extra, differences = self.expected, self.found, list(extra), []
        for row in missing:
            excuse = self._harmless(expected, row, found)
            iou, _ = overlaps(expected.boxes[row], found.boxes[extra])
            if not len(extra) or iou.max() < _SAME_OBJECT:
                differences.append(expected.difference(row, "missing", "The model has no such box.", excuse))
                continue
            same_label = found.labels[extra] == expected.labels[row]
            other = extra.pop(int(np.where(iou >= _SAME_OBJECT, iou + same_label, 0).argmax()))
            excuse = excuse and self._harmless(found, other, expected)
            differences.append(expected.difference(row, "changed", self._change(row, other), excuse))
        for row in extra:
            excuse = self._harmless(found, row, expected)
            differences.append(found.difference(row, "extra", "The reference has no such box.", excuse))
        return differences

    def _harmless(self, side: Rows, row: int, other: Rows) -> Excuse | None:
        """A weak box may come or go. A confident one needs a close replacement on the `other` side."""
        if not self._is_confident(side.scores[row]):
            return "harmless"
        close = (other.labels == side.labels[row]) & (np.abs(other.scores - side.scores[row]) <= _CLOSE_SCORE)
        close &= overlaps(side.boxes[row], other.boxes)[0] >= _CLOSE_IOU
        loose = Tolerance(name="close", box_px=0, score=0, mask=1, mask_mean=_CLOSE_MASK)
        replaced = any(not unequal_extra(side, row, other, int(index), loose) for index in np.flatnonzero(close))
        return "harmless" if replaced else None

    def _is_confident(self, score: float) -> bool:
        """Also where rounding could lift it to that, so that the answer is the same for both sides' scores."""
        return bool(score + score_limits(np.asarray(score), self.tolerance) >= CONFIDENT)

    def _harm(self, difference: Difference) -> float:
        """Its score, or 1 if confident. But rounding decides whether a box outside the image leaves a sliver in it."""
        assert difference.box is not None and difference.score is not None
        if self._is_confident(difference.score):
            return 1.0
        left, top, right, bottom = difference.box
        is_sliver = min(right - left, bottom - top) <= _SLIVER * self.tolerance.box_px
        return 0.0 if is_sliver else max(difference.score, _LEAST_HARM)

    def _change(self, row: int, other: int) -> str:
        expected, found = self.expected, self.found
        if distances(expected, row, found, other, self.tolerance) <= 1:
            return f"The box matches, but {unequal_extra(expected, row, found, other, self.tolerance)}."
        label = f"label {found.labels[other]} and " if found.labels[other] != expected.labels[row] else ""
        return (
            f"The model's nearest box, row {other}, is {np.abs(expected.boxes[row] - found.boxes[other]).max():.3g} px "
            f"off, with {label}score {found.scores[other]:.6f}."
        )


@dataclass(frozen=True)
class _Output:
    """One side's rows, asked why they do not include some box. `own` are those that the other side lacks."""

    hearing: Hearing
    rows: Rows
    own: list[int] = field(default_factory=list)

    def may_end_before(self, score: float) -> str | None:
        rules, limit = self.hearing.rules, score_limits(np.asarray(score), self.hearing.tolerance)
        if rules.score_thresh > 0 and score <= rules.score_thresh + limit:
            return f"Its score is at the threshold, {rules.score_thresh:g}."
        if len(self.rows) == rules.cap and score <= self.rows.scores.min() + limit:
            return f"The other side is full, with {rules.cap} boxes down to score {self.rows.scores.min():.4f}."
        return None

    def why_without(self, side: Rows, row: int) -> str | None:
        """A box that both sides have can suppress that row on one side only if their IoU is at the threshold."""
        rivals, is_borderline = self._suppressors(side, row)
        if len(rivals := rivals[is_borderline | np.isin(rivals, self.own)]):
            return f"The other side's row {rivals[0]} suppresses it."
        return self.may_end_before(side.scores[row])

    def covers(self, side: Rows, row: int) -> bool:
        """Whether that row is here, or has any reason not to be."""
        return bool(len(self._suppressors(side, row)[0]) or self.may_end_before(side.scores[row]))

    def _suppressors(self, side: Rows, row: int) -> tuple[Array, Array]:
        rules, tolerance, score = self.hearing.rules, self.hearing.tolerance, side.scores[row]
        may_come_first = self.rows.scores >= score - score_limits(score, tolerance)
        rivals = np.flatnonzero((self.rows.labels == side.labels[row]) & may_come_first)
        iou, slack = overlaps(side.boxes[row], self.rows.boxes[rivals], rules.iou_offset)
        excess, slack = iou - rules.nms_thresh, slack + tolerance.iou
        return rivals[excess > -slack], (excess <= slack)[excess > -slack]

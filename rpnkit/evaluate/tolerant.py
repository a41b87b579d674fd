"""Comparing one image's detections, where the networks' rounding moves every box and score a little."""

from dataclasses import dataclass

import numpy as np

from rpnkit.evaluate.findings import Difference, Excuse, ImageParity, Tolerance
from rpnkit.evaluate.matching import Array, Rows, match, overlaps, summarise, unpaired
from rpnkit.spec import ModelSpec

# docs/verify.md sets the drift that was measured beside each of these.
TOLERANCES = {
    "fp32": Tolerance(name="fp32", box_px=0.5, score=0.002, mask=0.01, iou=0.001, network=1e-3, allowance=0.01),
    "tf32": Tolerance(
        name="tf32", box_px=1, box_share=0.01, score=0.01, mask=0.1, iou=0.01, network=0.01, allowance=0.05
    ),
    "fp16": Tolerance(
        name="fp16", box_px=1, box_share=0.02, score=0.02, mask=0.15, iou=0.02, network=0.02, allowance=0.08
    ),
}
_SAME_OBJECT = 0.5  # the IoU from which a missing box and an extra one are told as one box that changed


@dataclass(frozen=True)
class Selection:
    """The rules by which the reference's last stage chose its boxes."""

    score_thresh: float
    nms_thresh: float
    cap: int
    iou_offset: int

    @classmethod
    def of(cls, spec: ModelSpec) -> "Selection":
        last, offset = spec.detections or spec.proposals, spec.proposals.rules.iou_offset
        cap = spec.detections.max_detections if spec.detections else spec.proposals.output_size
        return cls(last.score_thresh, last.nms_thresh, cap, offset)


def compare_detections(name: str, rules: Selection, expected: Rows, found: Rows, tolerance: Tolerance) -> ImageParity:
    """Match the boxes, and account for each that has no partner or whose mask differs."""
    partners = match(expected, found, tolerance)
    missing, extra = unpaired(partners, found)
    differences = _differing_masks(expected, found, partners, tolerance)
    lone = [(expected, found, row, "missing") for row in missing] + [(found, expected, row, "extra") for row in extra]
    excused: dict[str, set[int]] = {"missing": set(), "extra": set()}
    # Best first, since only a better box can suppress another.
    for having, lacking, row, kind in sorted(lone, key=lambda entry: -entry[0].scores[entry[2]]):
        causes = excused["extra" if kind == "missing" else "missing"]
        if account := _excuse(rules, having, lacking, row, causes, tolerance) or _tie(expected, having.scores[row]):
            excused[kind].add(row)
            differences.append(having.difference(row, kind, *account))
    missing = [row for row in missing if row not in excused["missing"]]
    extra = [row for row in extra if row not in excused["extra"]]
    failures = _unexcused(expected, found, missing, extra)
    return summarise(name, expected, found, partners, differences=[*failures, *differences])


def _differing_masks(expected: Rows, found: Rows, partners: Array, tolerance: Tolerance) -> list[Difference]:
    """These pairs are taken out of `partners`."""
    if expected.masks is None and found.masks is None:
        return []
    differences = []
    for row in np.flatnonzero(partners >= 0):
        if expected.masks is None or found.masks is None or expected.masks.shape[1:] != found.masks.shape[1:]:
            fault = "the other side has no mask of that size"
        elif (error := np.abs(expected.masks[row] - found.masks[partners[row]]).max()) > tolerance.mask:
            fault = f"its mask's probabilities are up to {error:.3g} off"
        else:
            continue
        differences.append(expected.difference(row, "changed", f"The box matches, but {fault}."))
        partners[row] = -1
    return differences


def _excuse(
    rules: Selection, having: Rows, lacking: Rows, row: int, causes: set[int], tolerance: Tolerance
) -> tuple[str, Excuse] | None:
    """Why drift within the tolerance could leave that row out of `lacking`, whose rows `causes` are excused."""
    score = having.scores[row]
    if rules.score_thresh > 0 and abs(score - rules.score_thresh) <= tolerance.score:
        return f"Its score is at the threshold, {rules.score_thresh:g}.", "threshold"
    if len(lacking) == rules.cap and len(having) <= rules.cap and score <= lacking.scores.min() + tolerance.score:
        return f"The other side is full, with {rules.cap} boxes down to score {lacking.scores.min():.4f}.", "cap"
    rivals = np.flatnonzero((lacking.labels == having.labels[row]) & (lacking.scores >= score - tolerance.score))
    for rival, iou in zip(rivals, overlaps(having.boxes[row], lacking.boxes[rivals], rules.iou_offset)[0], strict=True):
        if abs(iou - rules.nms_thresh) <= tolerance.iou:
            return f"Its IoU with the other side's row {rival} is {iou:.4f}, at the NMS threshold.", "rounding"
        if iou > rules.nms_thresh and rival in causes:
            return f"Suppressed by the other side's row {rival}, which is excused.", "follows"
    return None


def _tie(expected: Rows, score: float) -> tuple[str, Excuse] | None:
    """Flat parts of a photo give equal scores, which frameworks order as they like. Saturation is not a tie."""
    equal = int((np.abs(expected.scores - score) < 1e-5 * score * (1 - score)).sum())
    return (f"The reference has {equal} boxes with this score.", "tie") if equal > 1 and score < 0.99 else None


def _unexcused(expected: Rows, found: Rows, missing: list[int], extra: list[int]) -> list[Difference]:
    differences = []
    for row in missing:
        iou = overlaps(expected.boxes[row], found.boxes[extra])[0]
        same_label = found.labels[extra] == expected.labels[row]
        if not len(extra) or iou.max() < _SAME_OBJECT:
            differences.append(expected.difference(row, "missing", "The model has no such box."))
            continue
        other = extra.pop(int(np.where(iou >= _SAME_OBJECT, iou + same_label, 0).argmax()))
        reason = (
            f"The model's nearest box, row {other}, is {np.abs(expected.boxes[row] - found.boxes[other]).max():.3g} px "
            f"off, with label {found.labels[other]} and score {found.scores[other]:.4f}."
        )
        differences.append(expected.difference(row, "changed", reason))
    return differences + [found.difference(row, "extra", "The reference has no such box.") for row in extra]

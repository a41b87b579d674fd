"""Comparing one image's detections, where the networks' rounding moves every box and score a little."""

from dataclasses import dataclass

import numpy as np

from rpnkit.evaluate.parity.findings import Difference, Excuse, ImageParity, Tolerance
from rpnkit.evaluate.parity.matching import Array, Rows, match, overlaps, summarise, unpaired
from rpnkit.spec import ModelSpec

# docs/parity.md sets the drift that was measured beside each of these.
_FP32 = Tolerance(
    name="fp32", box_px=0.5, score=0.002, mask=0.01, iou=0.001, network=2e-4, allowance=0.01, drift=0.05, lost=1e-4
)
_FP16 = Tolerance(
    name="fp16",
    box_px=1,
    box_share=0.02,
    score=0.02,
    mask=0.15,
    iou=0.02,
    network=0.02,
    allowance=0.05,
    drift=0.12,
    lost=1e-3,
)
TOLERANCES = {"fp32": _FP32, "fp16": _FP16, "tf32": _FP16.model_copy(update={"name": "tf32"})}  # both keep 10 bits
_SAME_OBJECT = 0.5  # the IoU from which a missing box and an extra one are told as one box that changed
_NEAR, _LOST_SCORE = 0.1, 0.5  # an object is lost if the best box this near it, by IoU, scores this much less
_SCORE_ROUNDING = 1e-6  # backends differ by a few float32 steps in sigmoid and softmax

_Account = tuple[str, Excuse | None]


@dataclass(frozen=True)
class Selection:
    """The rules by which the reference's last stage chose its boxes."""

    score_thresh: float
    nms_thresh: float
    cap: int
    iou_offset: int
    by_label: bool  # otherwise NMS is by level, which the outputs do not show

    @classmethod
    def of(cls, spec: ModelSpec) -> "Selection":
        last, offset = spec.detections or spec.proposals, spec.proposals.rules.iou_offset
        cap = spec.detections.max_detections if spec.detections else spec.proposals.output_size
        return cls(last.score_thresh, last.nms_thresh, cap, offset, spec.detections is not None)


def compare_detections(
    name: str, rules: Selection, expected: Rows, found: Rows, tolerance: Tolerance, candidates: Rows | None = None
) -> ImageParity:
    """Match the boxes, and account for each that has no partner or whose mask differs.

    One with no cause in the outputs is put under the allowance, if there is one, for the verdict to weigh.
    `candidates`, the reference's boxes before NMS, let two that have one score be seen to have changed places.
    """
    partners = match(expected, found, tolerance)
    missing, extra = unpaired(partners, found)
    sides = {"missing": (expected, found), "extra": (found, expected)}
    lone = [("missing", row) for row in missing] + [("extra", row) for row in extra]
    accounts: dict[tuple[str, int], _Account] = {}
    for row in extra:
        if account := _impossible(rules, found, row, tolerance) or _swap(
            rules, expected, found, row, missing, candidates
        ):
            accounts["extra", row] = account
    known = -1
    while known < len(accounts):  # each excuse can account for the boxes that its box suppresses
        known = len(accounts)
        for kind, row in lone:
            if (kind, row) not in accounts:
                other = "extra" if kind == "missing" else "missing"
                having, lacking = sides[kind]
                account = _excuse(rules, having, lacking, row, accounts, other, tolerance)
                if account := account or _tie(expected, having.scores[row]):
                    accounts[kind, row] = account
    unseen: Excuse | None = "allowance" if tolerance.allowance else None
    left = {kind: [row for side, row in lone if side == kind and (side, row) not in accounts] for kind in sides}
    differences = [
        *_out_of_order(found),
        *_unaccounted(expected, found, left["missing"], left["extra"], unseen),
        *_differing_masks(expected, found, partners, tolerance, unseen),
        *(sides[kind][0].difference(row, kind, *account) for (kind, row), account in accounts.items()),
    ]
    lost = sum(_is_lost(*sides[kind], row) for kind, rows in left.items() for row in rows)
    return summarise(name, expected, found, partners, differences=differences, lost=lost)


def _out_of_order(found: Rows) -> list[Difference]:
    rises = np.flatnonzero(np.diff(found.scores) > _SCORE_ROUNDING) + 1
    return [
        Difference(
            kind="fault", reason=f"The model's row {row} scores more than the row before, but the best go first."
        )
        for row in rises[:1]
    ]


def _impossible(rules: Selection, found: Rows, row: int, tolerance: Tolerance) -> _Account | None:
    """Why no drift in the networks could make the last stage return that row."""
    if row >= rules.cap:
        return f"At most {rules.cap} boxes are due.", None
    if found.scores[row] < rules.score_thresh - _SCORE_ROUNDING:
        return f"Its score is under the threshold, {rules.score_thresh:g}.", None
    others = np.flatnonzero((found.labels == found.labels[row]) & (np.arange(len(found)) != row))
    if rules.by_label:
        iou, slack = overlaps(found.boxes[row], found.boxes[others], rules.iou_offset)
        clashes = iou > rules.nms_thresh + slack + tolerance.iou
    else:
        clashes = (found.boxes[others] == found.boxes[row]).all(1) & (found.scores[others] == found.scores[row])
        clashes &= rules.nms_thresh < 1 and (found.boxes[row, 2:] > found.boxes[row, :2]).all()
    return (f"NMS cannot keep both it and the model's row {others[clashes][0]}.", None) if clashes.any() else None


def _swap(
    rules: Selection, expected: Rows, found: Rows, row: int, missing: list[int], candidates: Rows | None
) -> _Account | None:
    """Whether that extra row is a candidate that the reference suppressed with a missing box of the same score."""
    if candidates is None:
        return None
    box, score, label = found.boxes[row], found.scores[row], found.labels[row]

    def rivals(rows: Rows) -> Array:
        return (rows.labels == label) & (np.abs(rows.scores - score) <= _SCORE_ROUNDING)

    if not np.isclose(candidates.boxes[rivals(candidates)], box, rtol=0, atol=0.01).all(1).any():
        return None
    tied = np.intersect1d(np.flatnonzero(rivals(expected)), missing).astype(int)
    tied = tied[overlaps(box, expected.boxes[tied], rules.iou_offset)[0] > rules.nms_thresh]
    return (f"The reference's row {tied[0]} suppresses it there, with the same score.", "tie") if len(tied) else None


def _excuse(
    rules: Selection,
    having: Rows,
    lacking: Rows,
    row: int,
    accounts: dict[tuple[str, int], _Account],
    other: str,
    tolerance: Tolerance,
) -> _Account | None:
    """Why drift within the tolerance could leave that row out of `lacking`, whose rows `accounts` has as `other`."""
    score = having.scores[row]
    if rules.score_thresh > 0 and abs(score - rules.score_thresh) <= tolerance.score:
        return f"Its score is at the threshold, {rules.score_thresh:g}.", "threshold"
    if len(lacking) == rules.cap and score <= lacking.scores.min() + tolerance.score:
        return f"The other side is full, with {rules.cap} boxes down to score {lacking.scores.min():.4f}.", "cap"
    rivals = np.flatnonzero((lacking.labels == having.labels[row]) & (lacking.scores >= score - tolerance.score))
    iou, slack = overlaps(having.boxes[row], lacking.boxes[rivals], rules.iou_offset)
    if (near := np.abs(iou - rules.nms_thresh) <= tolerance.iou + slack).any():
        rival = f"the other side's row {rivals[near][0]}"
        return f"Its IoU with {rival} is {iou[near][0]:.4f}, at the NMS threshold.", "rounding"
    for suppressor in rivals[iou > rules.nms_thresh].tolist():
        if accounts.get((other, suppressor), ("", None))[1]:
            return f"Suppressed by the other side's row {suppressor}, which is excused.", "follows"
    return None


def _tie(expected: Rows, score: float) -> _Account | None:
    """Flat parts of a photo give equal scores, which frameworks order as they like. Saturation is not a tie."""
    equal = int((np.abs(expected.scores - score) < 1e-5 * score * (1 - score)).sum())
    return (f"The reference has {equal} boxes with this score.", "tie") if equal > 1 and score < 0.99 else None


def _unaccounted(
    expected: Rows, found: Rows, missing: list[int], extra: list[int], excuse: Excuse | None
) -> list[Difference]:
    """A missing box and an extra one in its place are told as one that changed."""
    differences, extra = [], list(extra)
    for row in missing:
        iou = overlaps(expected.boxes[row], found.boxes[extra])[0]
        if not len(extra) or iou.max() < _SAME_OBJECT:
            differences.append(expected.difference(row, "missing", "The model has no such box.", excuse))
            continue
        same_label = found.labels[extra] == expected.labels[row]
        other = extra.pop(int(np.where(iou >= _SAME_OBJECT, iou + same_label, 0).argmax()))
        label = f"label {found.labels[other]} and " if found.labels[other] != expected.labels[row] else ""
        reason = (
            f"The model's nearest box, row {other}, is {np.abs(expected.boxes[row] - found.boxes[other]).max():.3g} px "
            f"off, with {label}score {found.scores[other]:.6f}."
        )
        differences.append(expected.difference(row, "changed", reason, excuse))
    return differences + [found.difference(row, "extra", "The reference has no such box.", excuse) for row in extra]


def _is_lost(having: Rows, lacking: Rows, row: int) -> bool:
    """Many proposals cover a confident object, so drift can trade its box for another but hardly take it away."""
    near = (lacking.labels == having.labels[row]) & (overlaps(having.boxes[row], lacking.boxes)[0] > _NEAR)
    return bool(having.scores[row] - lacking.scores[near].max(initial=0) > _LOST_SCORE)


def _differing_masks(
    expected: Rows, found: Rows, partners: Array, tolerance: Tolerance, unseen: Excuse | None
) -> list[Difference]:
    """These pairs are taken out of `partners`. A box at the border between two pyramid levels can cause one."""
    if expected.masks is None and found.masks is None:
        return []
    differences = []
    for row in np.flatnonzero(partners >= 0).tolist():
        if expected.masks is None or found.masks is None or expected.masks.shape[1:] != found.masks.shape[1:]:
            fault, excuse = "the other side has no mask of that size", None
        elif (error := np.abs(expected.masks[row] - found.masks[partners[row]]).max()) > tolerance.mask:
            fault, excuse = f"its mask's probabilities are up to {error:.3g} off", unseen
        else:
            continue
        differences.append(expected.difference(row, "changed", f"The box matches, but {fault}.", excuse))
        partners[row] = -1
    return differences

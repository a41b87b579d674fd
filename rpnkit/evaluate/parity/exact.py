"""Holding one image's proposals to the exact contract."""

from collections.abc import Sequence

import numpy as np

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.findings import Difference, Excuse, ImageParity, Kind, StageCheck
from rpnkit.evaluate.parity.matching import Rows, match, overlaps, summarise, unpaired
from rpnkit.evaluate.parity.replay import Candidates, Replay
from rpnkit.evaluate.parity.tolerances import CONTRACT
from rpnkit.spec import ProposalSpec


def compare_proposals(
    name: str, spec: ProposalSpec, candidates: Candidates, expected: Rows, found: Rows, any_tie_order: bool
) -> ImageParity:
    """`spec`, `candidates` and `expected` are the reference's. `any_tie_order` is for backends that lose it."""
    partners = match(expected, found, CONTRACT)
    if len(found) == len(expected) and (partners == np.arange(len(expected))).all():
        return summarise(name, expected, found, partners)
    model = Replay(spec, candidates, found, any_tie_order)
    if fault := model.run():
        stage, reason = fault
        differences = _failures(expected, found, partners, reason)
        return summarise(name, expected, found, partners, stage=stage, differences=differences)
    reference = Replay(spec, candidates, expected, any_tie_order=False)
    if fault := reference.run():
        broken = Difference(kind="fault", reason=f"The reference contradicts its own candidates. {fault[1]}")
        return summarise(name, expected, found, partners, differences=[broken])
    differences = [
        *_only_in(reference, model, "missing"),
        *_only_in(model, reference, "extra"),
        *_reordered(reference, model),
    ]
    place = {index: row for row, index in enumerate(model.kept)}
    partners = np.array([place.get(index, -1) for index in reference.kept], int)  # two anchors can give one box
    return summarise(name, expected, found, partners, differences=differences)


def _failures(expected: Rows, found: Rows, partners: Array, reason: str) -> list[Difference]:
    """The first fault, then every box that has no partner. Past a fault, nothing can be excused."""
    missing, extra = unpaired(partners, found)
    return [
        Difference(kind="fault", reason=reason),
        *(expected.difference(row, "missing", "The model has no such box.") for row in missing),
        *(found.difference(row, "extra", "The reference has no such box.") for row in extra),
    ]


def _only_in(having: Replay, lacking: Replay, kind: Kind) -> list[Difference]:
    shared = set(lacking.kept)
    return [
        having.output.difference(row, kind, *_why_dropped(lacking, index))
        for row, index in enumerate(having.kept)
        if index not in shared
    ]


def _why_dropped(replay: Replay, index: int) -> tuple[str, Excuse]:
    table, spec = replay.candidates, replay.spec
    logit, level = table.logits[index], table.levels[index]
    if replay.may_be_suppressed[index]:
        rival = replay.rival[index]
        (iou,), (slack,) = overlaps(table.boxes[rival], table.boxes[index, None], spec.rules.iou_offset)
        suppressed = f"Suppressed by the other side's row {replay.kept.index(rival)}, at IoU {iou:.7f}"
        if abs(iou - spec.nms_thresh) <= slack:
            return f"{suppressed}, which is within rounding of the threshold.", "rounding"
        if table.logits[rival] == logit:
            return f"{suppressed}, which has the same logit.", "tie"
        return f"{suppressed}, which this side does not keep.", "follows"
    if logit == table.cut_logits[level] and table.cut_spares[level]:
        return f"It ties with the K-th logit of level {level}.", "tie"
    if logit in table.logits[replay.kept]:
        return "It ties with the last box under a cap.", "tie"
    return "An excused box took its place under a cap.", "follows"


def _reordered(reference: Replay, model: Replay) -> list[Difference]:
    shared = set(reference.kept) & set(model.kept)
    places = zip(
        ((row, index) for row, index in enumerate(reference.kept) if index in shared),
        (index for index in model.kept if index in shared),
        strict=True,
    )
    return [
        reference.output.difference(row, "reordered", "It changed places with a box of the same logit.", "tie")
        for (row, index), other in places
        if index != other
    ]


def proposal_stages(images: Sequence[ImageParity]) -> list[StageCheck]:
    """A post-processor's three stages, and the form of its output. The replay of an image stops at its first fault."""
    measured: dict[str, tuple[float | None, float | None, str]] = {
        "candidates": (max(image.box_error for image in images), CONTRACT.box_px, "px"),
        "suppression": (None, None, ""),
        "merge": (max(image.score_error for image in images), CONTRACT.score, "in score"),
        "output": (None, None, ""),
    }
    stages = []
    for name, (error, tolerance, unit) in measured.items():
        if broken := [image for image in images if image.stage == name]:
            detail = f"On {broken[0].name}. {broken[0].failures[0].reason}"
            stages.append(StageCheck(name=name, status="diverges", detail=detail))
        elif any(image.failures for image in images):
            stages.append(StageCheck(name=name, status="not run", detail="The check stopped at a fault elsewhere."))
        else:
            stages.append(StageCheck(name=name, status="agrees", error=error, tolerance=tolerance, unit=unit))
    return stages

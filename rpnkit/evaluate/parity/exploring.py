"""Finding the reference's near misses: its own networks run on every proposal that rounding could keep."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.findings import Tolerance
from rpnkit.evaluate.parity.first_stage import on_device_of, run_to_proposals
from rpnkit.evaluate.parity.matching import Rows
from rpnkit.evaluate.parity.near_misses import Contest, NearMisses, Selection, Standing
from rpnkit.evaluate.parity.tolerances import Rounding, objectness_limits, score_limits, tolerance_for
from rpnkit.frameworks.source import Source
from rpnkit.reference import Detector
from rpnkit.reference.proposals import candidates_per_image
from rpnkit.spec import DetectionSpec, ProposalSpec, RoiAlignSpec, Step
from rpnkit.spec.limits import MAX_K

_WIDER = 2  # each level's top-k is widened by this factor; only a flat image has more within rounding of the K-th
_WITH_EXTRAS = 4  # the near misses that get a mask, or other maps, number at most this many times the cap
_MAP_VALUES = 1 << 22  # in all of an image's near misses: a box's heat maps are as large as seventy masks
_ROWS_AT_ONCE = 100  # through a head, so that memory stays below the reference's own
_PAST_BORDER = 1e-5  # more than float32 rounds a small box's sides by


@dataclass(frozen=True)
class _Table:
    """Candidates, as parallel arrays. Under a pooling step's name, `rows.extras` holds factors [n, 2] on its boxes."""

    rows: Rows
    standing: Array
    repeats: Array

    def __getitem__(self, chosen: Any) -> "_Table":
        return _Table(self.rows[chosen], self.standing[chosen], self.repeats[chosen])

    @classmethod
    def joined(cls, parts: Iterable["_Table"]) -> "_Table":
        arrays = [part.rows.arrays() | {"standing": part.standing, "repeats": part.repeats} for part in parts]
        columns = {name: np.concatenate([part[name] for part in arrays]) for name in arrays[0]}
        standing, repeats = columns.pop("standing"), columns.pop("repeats")
        return cls(Rows.from_arrays(columns), standing, repeats)

    def best_first(self) -> "_Table":
        return self[np.argsort(-self.rows.scores, kind="stable")]

    def may_survive(self, rules: Selection, tolerance: Tolerance, possible: Standing, certain: Standing) -> Array:
        """Which of these detections may come out of NMS, where those are the standings that count as such."""
        slack = score_limits(self.rows.scores, tolerance)
        must_enter = (self.standing >= certain) & (self.rows.scores > rules.score_thresh + slack)
        contest = Contest(self.rows.boxes, self.rows.scores, slack, self.rows.labels)
        return contest.survivors(self.standing >= possible, must_enter, rules, tolerance.iou)[0]


@torch.no_grad()
def find_near_misses(source: Source, inputs: Mapping[str, Array], rounding: Rounding) -> NearMisses:
    """Those of the one image in `inputs`, in the network's pixels."""
    fine, coarse = tolerance_for("fp32", rounding), tolerance_for("fp16", rounding)
    tensors, spec = run_to_proposals(source, inputs), source.spec
    entering, surviving = _proposals(spec.proposals, Selection.of(spec.without_second_stage()), tensors, fine, coarse)
    if source.detector is None or spec.detections is None:
        table = entering[surviving > Standing.NEVER]
        return NearMisses(table.rows, table.standing, table.repeats, {})
    proposals = replace(entering, standing=surviving)[surviving > Standing.NEVER]
    return _SecondStage(source.detector, tensors, fine, coarse).near_misses(proposals)


def _proposals(
    spec: ProposalSpec, rules: Selection, tensors: Mapping[str, Any], fine: Tolerance, coarse: Tolerance
) -> tuple[_Table, Array]:
    """The candidates with their standing as they enter NMS, and their standing after the merge."""
    # 1. Select with every bound a little wider.
    wider = {"min_size": spec.min_size * (1 - coarse.iou), "score_thresh": spec.score_thresh * (1 - coarse.logit)}
    widened = spec.model_copy(update=wider | {"pre_nms_top_n": _WIDER * spec.pre_nms_top_n})
    padded_size = None if tensors["images"] is None else tuple(tensors["images"].shape[2:])
    (by_level,) = candidates_per_image(
        widened, tensors["objectness"], tensors["deltas"], tensors["image_sizes"], padded_size
    )
    boxes, logits = (torch.cat(parts).cpu().numpy() for parts in zip(*by_level, strict=True))
    levels = np.repeat(np.arange(spec.levels), [len(level_logits) for _, level_logits in by_level])
    order = np.argsort(-logits, kind="stable")
    boxes, logits, levels = boxes[order], logits[order].astype(np.float64), levels[order]
    # 2. Note each level's last logit inside the top-k, its first outside, and the last that was looked at.
    ranked = tensors["objectness"] if spec.rules.top_k == "first" else [level_logits for _, level_logits in by_level]
    ranks = [spec.top_k, spec.top_k + 1, _WIDER * spec.top_k] if spec.top_k else [None] * 3
    last_in, first_out, last_seen = np.array([_at_ranks(level, ranks) for level in ranked])[levels].T
    # 3. Follow the candidates through NMS, once for each precision.
    shorter_side = (boxes[:, 2:] - boxes[:, :2]).min(1) + spec.rules.pixel_offset
    entering, surviving = (np.full(len(logits), Standing.NEVER, np.int8) for _ in range(2))
    for tolerance in (fine, coarse):
        slack = objectness_limits(logits, tolerance)
        possible = logits >= np.maximum(last_in, spec.min_logit) - slack
        possible &= shorter_side >= spec.min_size * (1 - tolerance.iou)
        certain = logits > np.maximum(first_out, spec.min_logit) + slack
        certain &= shorter_side >= spec.min_size * (1 + tolerance.iou)
        contest = Contest(boxes, logits, slack, levels)
        may_survive, must_survive = contest.survivors(possible, certain, rules, tolerance.iou)
        if spec.level_cap < spec.output_size:
            for members in (levels == level for level in range(spec.levels)):
                _, within_cap = contest.capped(may_survive & members, members, spec.level_cap)
                certain &= within_cap | ~members
            may_survive, must_survive = contest.survivors(possible, certain, rules, tolerance.iou)
        _promote(entering, possible, certain, tolerance is fine)
        _promote(surviving, may_survive, must_survive, tolerance is fine)
    rows = Rows(boxes, (0.5 + 0.5 * np.tanh(logits / 2)).astype(np.float32), np.zeros(len(boxes), np.int32))
    is_flat = last_seen >= last_in - objectness_limits(last_in, coarse)
    repeats = is_flat & np.isfinite(last_seen) & (logits <= first_out + objectness_limits(logits, coarse))
    return _Table(rows, entering, repeats), surviving


def _at_ranks(logits: torch.Tensor, ranks: list[Any]) -> list[float]:
    """The logit at each rank, counted from 1, or minus infinity where there is none."""
    descending = -np.sort(-logits.float().cpu().numpy().ravel())
    return [float(descending[rank - 1]) if rank and rank <= len(descending) else -np.inf for rank in ranks]


def _promote(standing: Array, possible: Array, certain: Array, at_fp32: bool) -> None:
    for holds, rank in (
        (possible, Standing.POSSIBLE if at_fp32 else Standing.POSSIBLE_AT_FP16),
        (possible & certain, Standing.CERTAIN_AT_FP32 if at_fp32 else Standing.CERTAIN),
    ):
        standing[holds] = np.maximum(standing[holds], rank)


def without_nms(step: Step, tolerance: Tolerance) -> Step:
    """A `select_detections` step that returns all its candidates, and those just under its threshold too."""
    spec: DetectionSpec = step.spec
    threshold = spec.score_thresh - float(score_limits(np.asarray(spec.score_thresh), tolerance))
    no_limits = {"nms_thresh": 1, "nms_inclusive": False, "max_detections": MAX_K}
    return step.model_copy(update={"spec": spec.replace(score_thresh=threshold, **no_limits)})


@dataclass(frozen=True)
class _SecondStage:
    detector: Detector
    tensors: Mapping[str, Any]
    fine: Tolerance
    coarse: Tolerance

    def near_misses(self, proposals: _Table) -> NearMisses:
        spec = self.detector.spec
        (proposing,), (selecting,) = spec.steps_of("propose"), spec.steps_of("select_detections")
        first, last = spec.steps.index(proposing) + 1, spec.steps.index(selecting)
        box_steps, extra_steps = spec.steps[first:last], spec.steps[last + 1 :]
        # 1. Score the proposals. They run in groups of one `Standing`, which their detections inherit.
        empty = proposals[:0]
        proposals = self._with_other_poolings(proposals, box_steps, proposing)
        scoring, scored = [*box_steps, without_nms(selecting, self.coarse)], [empty]
        for standing, repeats in sorted(set(zip(proposals.standing, proposals.repeats, strict=True))):
            alike = proposals.rows[(proposals.standing == standing) & (proposals.repeats == repeats)]
            for tensors in self._run(scoring, proposing, alike):
                rows = Rows.from_outputs({name: tensors[name].cpu().numpy() for name in selecting.outputs}, 0)
                scored.append(_Table(rows, np.full(len(rows), standing), np.full(len(rows), repeats)))
        table = _Table.joined(scored).best_first()
        # 2. Leave out what the last NMS or its cap is sure to remove.
        rules = Selection.of(spec)
        likely = table.may_survive(rules, self.fine, Standing.POSSIBLE, Standing.CERTAIN_AT_FP32)
        possible = table.may_survive(rules, self.coarse, Standing.POSSIBLE_AT_FP16, Standing.CERTAIN)
        # 3. Give masks to the likely ones, and then to the best of the rest.
        parts = table[likely], table[possible & ~likely]
        table = _Table.joined(self._with_other_poolings(part, extra_steps, selecting) for part in parts)
        extras: dict[str, list[Array]] = {name: [] for name in spec.extra_outputs}
        for tensors in self._run(extra_steps, selecting, table.rows[: _WITH_EXTRAS * rules.cap]):
            for name, maps in extras.items():
                maps.append(tensors[name][0].cpu().numpy())
            if sum(array.size for maps in extras.values() for array in maps) > _MAP_VALUES:
                break
        computed = {name: np.concatenate(maps) for name, maps in extras.items() if maps}
        return NearMisses(replace(table.rows, extras={}), table.standing, table.repeats, computed)

    def _run(self, steps: Iterable[Step], after: Step, rows: Rows) -> Iterator[dict[str, Any]]:
        """The tensors of `steps` if the step `after` had returned `rows`, a few rows at a time."""
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            chunk = rows[start : start + _ROWS_AT_ONCE]
            given = [*(chunk.boxes, chunk.scores, chunk.labels)[: len(after.outputs) - 1], np.int32(len(chunk))]
            tensors = dict(self.tensors)
            for name, array in zip(after.outputs, given, strict=True):
                tensors[name] = on_device_of(self.detector, np.asarray(array)[None])
            for step in steps:
                pooled = {}
                if step.name in chunk.extras:
                    boxes, factors = tensors[step.inputs[1]], on_device_of(self.detector, chunk.extras[step.name])
                    growth = (boxes[..., 2:] - boxes[..., :2]) * (factors - 1) / 2
                    pooled = {step.inputs[1]: boxes + torch.cat([-growth, growth], -1)}
                tensors |= self.detector.run_step(step, tensors | pooled)
            yield tensors

    def _with_other_poolings(self, table: _Table, steps: Sequence[Step], after: Step) -> _Table:
        """Add a twin of each row whose box rounding could take across a border at which RoIAlign's result jumps."""
        poolings = [step for step in steps if step.operation == "roi_align"]
        unmoved = {step.name: np.ones((len(table.rows), 2), np.float32) for step in poolings}
        pooled_boxes = self._pooled_boxes(table.rows, steps, poolings, after)
        table, twins = _Table(replace(table.rows, extras=unmoved), table.standing.copy(), table.repeats), []
        for step in poolings:
            for factors in _stretches_to_borders(step.spec, pooled_boxes[step.inputs[1]]):
                gap = np.abs(factors - 1).max(1)
                near, very_near = gap <= self.coarse.box_share, gap <= self.fine.box_share + _PAST_BORDER
                rows = replace(table.rows, extras=unmoved | {step.name: factors.astype(np.float32)})
                standing = np.where(very_near, Standing.POSSIBLE, Standing.POSSIBLE_AT_FP16).astype(np.int8)
                twins.append(_Table(rows, np.minimum(table.standing, standing), table.repeats)[near])
                if after.operation == "propose":  # a box head's pooling decides the score and the box too
                    at_most = np.where(very_near, Standing.POSSIBLE, Standing.CERTAIN_AT_FP32)
                    table.standing[near] = np.minimum(table.standing, at_most)[near]
        return _Table.joined([table, *twins]).best_first()

    def _pooled_boxes(
        self, rows: Rows, steps: Sequence[Step], poolings: Sequence[Step], after: Step
    ) -> dict[str, Array]:
        """The boxes that each of `poolings` reads. In a cascade, the heads before it have moved them."""
        names = {step.inputs[1] for step in poolings}
        last = max((place for place, step in enumerate(steps) if names.intersection(step.outputs)), default=-1)
        chunks = [{name: run[name][0].cpu() for name in names} for run in self._run(steps[: last + 1], after, rows)]
        return {name: np.concatenate([rows.boxes[:0], *(chunk[name] for chunk in chunks)]) for name in names}


def _stretches_to_borders(spec: RoiAlignSpec, boxes: Array) -> Iterator[Array]:
    """Factors [n, 2] on each box's sides that take it just into another level, or to another number of samples."""

    def past(factors: Array) -> Array:
        return factors * np.where(factors > 1, 1 + _PAST_BORDER, 1 - _PAST_BORDER)

    sides = (boxes[:, 2:] - boxes[:, :2]).astype(np.float64).clip(min=1e-6)
    areas = (sides + spec.pixel_offset).prod(1, keepdims=True)
    for least_area in spec.level_areas:
        yield past(((sides + spec.pixel_offset) * np.sqrt(least_area / areas) - spec.pixel_offset) / sides)
    if spec.sampling_ratio == 0:
        levels = np.searchsorted(spec.level_areas, areas, "right")
        side_per_sample = spec.output_size * np.array(spec.strides)[levels]
        factors = past(np.round(sides / side_per_sample) * side_per_sample / sides)
        yield np.where([True, False], factors, 1)
        yield np.where([False, True], factors, 1)

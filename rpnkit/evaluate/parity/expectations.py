"""The right answers, computed with PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rpnkit.evaluate.data.samples import Sample
from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.cases import Answer
from rpnkit.evaluate.parity.decoding import record_decoded
from rpnkit.evaluate.parity.exploring import find_near_misses
from rpnkit.evaluate.parity.first_stage import measure_rounding, on_device_of
from rpnkit.evaluate.parity.matching import Rows
from rpnkit.evaluate.parity.near_misses import NearMisses
from rpnkit.evaluate.parity.replay import Candidates
from rpnkit.evaluate.parity.tolerances import Rounding
from rpnkit.frameworks.source import Source
from rpnkit.reference.boxes import clip_limits
from rpnkit.reference.proposals import anchor_steps, grid_anchors, propose, select_candidates
from rpnkit.spec import ProposalSpec, head_names

Size = tuple[int, int]


def expect(source: Source, sample: Sample, rounding: Rounding) -> list[Answer]:
    """What `source` finds in each image of `sample`, and what it chose among."""
    if not source.spec.steps_of("network"):
        return [Answer(*pair) for pair in zip(*expect_proposals(source.spec.proposals, sample.inputs), strict=True)]
    if sample.photo is not None:
        found = source.detect(sample.photo)
        near_misses = _lazy_near_misses(source, sample, 0, rounding)
        return [Answer(Rows.from_detections(found), decoded=record_decoded(found), near_misses=near_misses)]
    outputs = run_source(source, sample.inputs)
    return [
        Answer(Rows.from_outputs(outputs, image), near_misses=_lazy_near_misses(source, sample, image, rounding))
        for image in range(len(outputs["counts"]))
    ]


def rounding_of(source: Source, samples: Sequence[Sample]) -> Rounding:
    """How the source's networks round, measured on the most varied of `samples`: a blank frame would show little."""
    if not source.spec.steps_of("network"):
        return Rounding()
    sample = max(samples, key=lambda s: float((s.inputs["images"][0] if s.photo is None else s.photo[::8, ::8]).std()))
    return measure_rounding(source, _inputs(source, sample, 0))


def _inputs(source: Source, sample: Sample, image: int) -> Mapping[str, Array]:
    return sample.inputs_of(image) if sample.photo is None else source.inputs(sample.photo)


def _lazy_near_misses(source: Source, sample: Sample, image: int, rounding: Rounding) -> Callable[[], NearMisses]:
    """They cost as much as the reference itself, and an image on which all boxes match needs none."""

    @cache
    def near_misses() -> NearMisses:
        found = find_near_misses(source, _inputs(source, sample, image), rounding)
        scale = np.tile(sample.scale(source.spec)[::-1], 2).astype(np.float32)
        return replace(found, rows=replace(found.rows, boxes=found.rows.boxes * scale))

    return near_misses


@torch.no_grad()
def run_source(source: Source, inputs: Mapping[str, Array], device: str = "cpu") -> dict[str, Array]:
    """The outputs for a model's own inputs. A network runs where its weights are, a post-processor on `device`."""
    if not source.spec.steps_of("network"):
        outputs: Any = propose(source.spec.proposals, *_heads(source.spec.proposals, inputs, device))
    else:
        outputs = source.exportable(*(on_device_of(source.exportable, inputs[n]) for n in source.spec.input_names))
    return {name: tensor.cpu().numpy() for name, tensor in zip(source.spec.output_names, outputs, strict=True)}


def expect_proposals(
    spec: ProposalSpec, inputs: Mapping[str, Array], padded_size: Size | None = None
) -> tuple[list[Rows], list[Candidates]]:
    objectness, deltas, sizes = _heads(spec, inputs, "cpu")
    results = propose(spec, objectness, deltas, sizes, padded_size)
    outputs = {name: tensor.numpy() for name, tensor in zip(("boxes", "scores", "counts"), results, strict=True)}
    grids = [(t.shape[2], t.shape[3]) for t in objectness]
    anchors = [
        grid_anchors(spec, level, grids[level][1], steps, sizes.device)
        for level, steps in enumerate(anchor_steps(spec, grids, padded_size))
    ]
    tables = [
        _merged([_level(spec, o[n], d[n], a, limits) for o, d, a in zip(objectness, deltas, anchors, strict=True)])
        for n, limits in enumerate(clip_limits(sizes, spec.coding))
    ]
    return [Rows.from_outputs(outputs, image) for image in range(len(sizes))], tables


def _heads(spec: ProposalSpec, inputs: Mapping[str, Array], device: str) -> tuple[list[Tensor], list[Tensor], Tensor]:
    heads = [torch.as_tensor(inputs[name], device=device) for name in head_names(spec.levels) if name in inputs]
    levels = len(heads) // 2
    return heads[:levels], heads[levels:], torch.as_tensor(inputs["image_sizes"], device=device)


def _level(spec: ProposalSpec, objectness: Tensor, deltas: Tensor, anchors_at: Any, limits: Tensor) -> Candidates:
    """One level's candidates, with the top-k widened to take in all that tie with the K-th."""

    def select(top_k: int) -> list[Array]:
        widened = spec.model_copy(update={"pre_nms_top_n": top_k})
        return [t.numpy() for t in select_candidates(widened, objectness, deltas, anchors_at, limits)]

    boxes, logits = select(spec.pre_nms_top_n)
    regular, cut, places, spares = len(logits), np.nan, 0, 0
    if spec.top_k is not None:
        ranked = objectness.float().numpy().ravel() if spec.rules.top_k == "first" else select(objectness.numel())[1]
        ranked = ranked[ranked > -np.inf]
        if len(ranked) > spec.top_k:
            cut = np.partition(ranked, -spec.top_k)[-spec.top_k]
            places, spares = spec.top_k - int((ranked > cut).sum()), int((ranked >= cut).sum()) - spec.top_k
            boxes, logits = select(spec.top_k + spares)
    rows = np.arange(len(logits))
    return Candidates(
        boxes, logits, rows * 0, rows >= regular, np.array([cut], np.float32), np.array([places]), np.array([spares])
    )


def _merged(levels: list[Candidates]) -> Candidates:
    joined = {name: np.concatenate([vars(level)[name] for level in levels]) for name in vars(levels[0])}
    joined["levels"] = np.repeat(np.arange(len(levels), dtype=np.int32), [len(level.logits) for level in levels])
    order = np.argsort(-joined["logits"], kind="stable")
    return Candidates(**joined | {name: joined[name][order] for name in ("boxes", "logits", "levels", "reserve")})

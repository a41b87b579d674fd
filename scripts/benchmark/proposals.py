"""The proposal stage alone: the base case, then one axis at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from rpnkit import reference, runtime
from rpnkit.reference import tuned
from rpnkit.reference.proposals import grid_anchors
from rpnkit.spec import DIALECTS
from scripts.benchmark import inputs, peers
from scripts.benchmark.inputs import head_cases, one_level, with_spec
from scripts.benchmark.racing import Contender, Laps, Result, Track, share_in_common
from support.cases import Case, assert_same_proposals
from support.models import exported
from support.torchvision_rpn import TorchvisionProposals

ONNX, ACCELERATE, CLASSIC = "ONNX file", "accelerate", "RPNPostProcessor"
EAGER, EXPORT, OPENVINO = "torchvision eager", "torchvision export", "OpenVINO"


def headline(track: Track) -> Iterator[Result]:
    cases = head_cases(count=8)
    laps = _race(track, "Proposals, base case", cases, {CLASSIC: _classic(cases)})
    for ours, peer in ((ONNX, EXPORT), (ONNX, OPENVINO), (ACCELERATE, EAGER), (CLASSIC, EAGER)):
        yield laps.result(ours, peer)
    yield _race(track, "One level, 6000 to 300", [one_level(case) for case in cases]).result(ONNX, EXPORT, OPENVINO)


def width(track: Track) -> Iterator[Result]:
    for work, cases in _cells():
        laps = _race(track, work, cases)
        yield laps.result(ONNX, EXPORT, OPENVINO)
        if ACCELERATE in laps.seconds:
            yield laps.result(ACCELERATE, EAGER)


def _cells() -> Iterator[tuple[str, list[Case]]]:
    for batch in (8, 32):
        yield f"Batch {batch}", head_cases(batch=batch, count=1)
    for size, count in (((320, 320), 4), ((2400, 4200), 1)):
        yield f"{size[0]}x{size[1]}", head_cases(size, count=count)
    yield "The bundled sample, 608x512", [inputs.bundled_sample()]
    cases = head_cases(first=8)
    for k in (100, 2000, 12_000):
        yield f"K = {k:,}", [inputs.with_k(case, k) for case in cases[:2]]
    yield "Crowded", [inputs.crowded(case) for case in cases]
    yield "Blank frame", head_cases(count=1, first=-1)
    yield "All scores tied", [inputs.all_tied(case) for case in cases]
    for dialect in (name for name in DIALECTS if name != "torchvision"):
        single = "faster-rcnn" in dialect
        yield dialect, [one_level(c, dialect) if single else with_spec(c, dialect=dialect) for c in cases]


def _race(track: Track, work: str, cases: Sequence[Case], others: dict[str, Contender] | None = None) -> Laps:
    """We are held to the exact contract. The peers know only torchvision's rules, and are checked against those."""
    spec, feeds = cases[0].spec, [case.feeds for case in cases]
    heads = [(*case.objectness, *case.deltas) for case in cases]
    theirs = [with_spec(case, dialect="torchvision", min_size=1e-3) for case in cases]
    scores = cases[0].expected[1][0]
    tied = len(scores.unique()) < len(scores) / 2  # then each peer picks its own anchors

    def exact(i: int, outputs: Sequence[Any]) -> float:
        assert_same_proposals(outputs, cases[i].expected)
        return 1.0

    def peer(run: Callable[[Any], Any]) -> Contender:
        return Contender(lambda i: run(heads[i]), lambda i, boxes: None if tied else _in_common(boxes, theirs[i]))

    eager = TorchvisionProposals(theirs[0])
    with runtime.load(exported(spec), threads=1) as model:
        contenders = {
            ONNX: Contender(lambda i: tuple(model.infer(feeds[i]).values()), exact),
            EAGER: peer(lambda tensors: eager(*tensors)),
            EXPORT: peer(peers.exported_by_torchvision(eager, heads[0])),
            OPENVINO: peer(peers.openvino_proposals(theirs[0])),
        }
        if spec.rules.second_stage:  # the frameworks that `accelerate` takes
            contenders[ACCELERATE] = Contender(lambda i: tuned.propose(spec, *cases[i].inputs), exact)
        return track.race(work, contenders | (others or {}), len(cases))


def _classic(cases: Sequence[Case]) -> Contender:
    """maskrcnn-benchmark's interface, which is handed its anchors."""
    cases = [with_spec(case, dialect="maskrcnn-benchmark", min_size=0) for case in cases]
    spec, size = cases[0].spec, inputs.BASE_SIZE[::-1]
    anchors = [
        reference.BoxList(grid_anchors(spec, level, t.shape[3], (s, s), t.device)(torch.arange(t.numel())), size)
        for level, (t, s) in enumerate(zip(cases[0].objectness, spec.strides, strict=True))
    ]
    layer = reference.RPNPostProcessor(1000, 1000, spec.nms_thresh, 0).eval()
    return Contender(
        lambda i: layer([anchors], cases[i].objectness, cases[i].deltas),
        lambda i, found: _in_common([image.bbox for image in found], cases[i]),
    )


def _in_common(found: Sequence[Any], case: Case) -> float:
    boxes, _, counts = case.expected
    return share_in_common(found, [rows[:count] for rows, count in zip(boxes, counts, strict=True)], tolerance=1e-2)

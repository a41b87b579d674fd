"""What the sections share: their options, their inputs, and the form of a check."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from support.cases import BUNDLED, HARD_KINDS, SAMPLE, Case, hard_case, read_case, small_spec
from support.kernel_jobs import Job, pooling, proposing, selecting

BASE_SIZE = (800, 1344)

Check = tuple[str, Callable[[], dict[str, Any] | None]]  # a name, and a call that raises or returns its figures


class NotRun(Exception):
    """Why this machine cannot do a check."""


@dataclass(frozen=True)
class Options:
    dry_run: bool
    heads: str | None

    @property
    def device(self) -> str:
        return "cpu" if self.dry_run else "cuda"


def base_case(options: Options) -> Case:
    """`options.heads`, or else the bundled sample's real head outputs, tiled to fill 800x1344."""
    return read_case(options.heads) if options.heads else resized(read_case(SAMPLE), BASE_SIZE)


def resized(case: Case, size: tuple[int, int]) -> Case:
    """`case`, tiled or cropped to images of `size`."""

    def fill(head: torch.Tensor, stride: int) -> torch.Tensor:
        rows, columns = (torch.arange(-(-side // stride)) % had for side, had in zip(size, head.shape[2:], strict=True))
        return head[:, :, rows[:, None], columns].contiguous()

    objectness, deltas = (list(map(fill, heads, case.spec.strides)) for heads in (case.objectness, case.deltas))
    return Case(case.spec, objectness, deltas, torch.tensor([size] * len(case.image_sizes), dtype=torch.int32))


def batched(case: Case, batch: int) -> Case:
    """The first image of `case`, `batch` times."""
    first = torch.zeros(batch, dtype=torch.int64)
    return Case(
        case.spec, [t[first] for t in case.objectness], [t[first] for t in case.deltas], case.image_sizes[first]
    )


def jobs(options: Options) -> Iterator[tuple[str, Job]]:
    """The most telling first. A dry run makes them all, and takes only the small one of each stage."""
    base, spec = base_case(options), small_spec()
    large = small_spec("tf-faster-rcnn", pre_nms_top_n=6000, post_nms_top_n=5500, fpn_post_nms_top_n=5500)
    crowded = small_spec("tf-faster-rcnn-graph", nms_thresh=0.05, post_nms_top_n=250, fpn_post_nms_top_n=250)
    small = {
        "small heads": proposing(hard_case(spec, "ties", batch=1)),
        "RoIAlign": pooling("torchvision", 7, [12, 0, 5]),
        "80 classes": selecting([60], num_classes=80),
    }
    others = {
        "real heads, batch 4": proposing(batched(base, 4)),
        "real float16 heads": proposing(base, torch.float16),
        "real heads, all tied": proposing(replace(base, objectness=list(map(torch.zeros_like, base.objectness)))),
        **{kind: proposing(hard_case(spec, kind, size=(320, 416), batch=3)) for kind in HARD_KINDS},
        "K = 6000": proposing(hard_case(large, "ties", size=(448, 448))),
        "NMS past its head": proposing(hard_case(crowded, "ties", size=(320, 320))),
        "adaptive RoIAlign, float16": pooling("detectron2", 14, [200], rows=200, channels=72, dtype=torch.float16),
        "channels-last RoIAlign": pooling("torchvision", 7, [200, 9], rows=200, channels=72, channels_last=True),
        "1,203 classes, all tied": selecting([100], spread=0, rows=100, num_classes=1203, score_thresh=0.0),
        **{path.stem: proposing(read_case(path)) for path in BUNDLED},
    }
    yield from (small if options.dry_run else small | others).items()


def capture(call: Callable[[], Any], options: Options) -> tuple[Callable[[], None], Any]:
    """`call`, which has run before, as a CUDA graph: what replays it, and the tensors that each replay fills."""
    if options.dry_run:
        outputs = call()
        return lambda: torch._foreach_copy_(tree_leaves(outputs), tree_leaves(call())), outputs
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = call()
    return graph.replay, outputs

"""The calls of the kernels that two sections hold to the reference."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from support.cases import BUNDLED, HARD_KINDS, hard_case, read_case, small_spec
from support.gpu.workload import Options, base_case, batched
from support.kernel_jobs import Job, pooling, proposing, selecting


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
        "probabilities": selecting([60], dialect="mmdetection", num_classes=20, takes_probabilities=True),
        "the +1 pixel": selecting([60], dialect="maskrcnn-benchmark", num_classes=3),
        **{path.stem: proposing(read_case(path)) for path in BUNDLED},
    }
    yield from (small if options.dry_run else small | others).items()

"""Our stages beside torchvision's on CUDA. A row passes if the answers agree; `meets_target` judges its speed.

A dry run times PyTorch's reference in place of the kernels, on small inputs, and its figures mean nothing.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn

import rpnkit
from rpnkit import kernels, reference
from scripts.benchmark.racing import LEAST_AGREEMENT, share_in_common
from scripts.gpu_checks.racing import race, wait
from support.cases import Case
from support.gpu.workload import Check, NotRun, Options, base_case, batched, capture, needs_torch_on_cuda, resized
from support.kernel_jobs import proposing
from support.torchvision_rpn import TorchvisionProposals

_TARGETS = {1: (100, 20), 32: (400, 0)}  # on an H100, by batch: at most these microseconds, at least this speed-up
_STAGES_TARGET = 5
_REPLAYS = 20


def checks(options: Options) -> Iterator[Check]:
    needs_torch_on_cuda(options)
    case = batched(base_case(options), 1)
    case = resized(case, (64, 96)) if options.dry_run else case
    torch.manual_seed(0)
    # torchvision leaves ties to its sort, and float16 or tiled heads are full of them.
    case.objectness = [logits + 1e-3 * torch.rand_like(logits) for logits in case.objectness]
    for batch in _TARGETS:
        yield f"proposals, CUDA graph, batch {batch}", partial(_proposals, batched(case, batch), options)
    yield "Mask R-CNN ResNet-50's stages, accelerate", partial(_stages, case, options)
    for batch in _TARGETS:
        yield f"each launch, batch {batch}", partial(_launches, batched(case, batch), options)


def _ours(case: Case, options: Options) -> Callable[[], Any]:
    propose = reference.propose if options.dry_run else kernels.propose
    return partial(propose, case.spec, *proposing(case).inputs_on(options.device))


def _proposals(case: Case, options: Options) -> dict[str, Any]:
    ours, batch = _ours(case, options), len(case.image_sizes)
    proposing(case).check(ours())
    replay, (boxes, _, counts) = capture(ours, options)
    # torchvision takes its strides from the padded size, which the peer reads from the first image.
    padded = [side * case.spec.strides[0] for side in case.objectness[0].shape[2:]]
    peer = TorchvisionProposals(case)
    peer.images.tensors = torch.zeros((), device=options.device).expand(batch, 3, *padded)
    theirs = partial(peer, *(head.to(options.device) for head in (*case.objectness, *case.deltas)))
    figures = race(replay, theirs, options, _REPLAYS)
    agreement = share_in_common([boxes[0, : counts[0]].cpu()], [theirs()[0].cpu().numpy()], 0.01)
    most, least = _TARGETS[batch]
    return _judged(figures, agreement, figures["us"] <= most and figures["speedup"] >= least, options)


def _stages(case: Case, options: Options) -> dict[str, Any]:
    """Only the transform and the stages remain of either model. The RPN head's outputs are real."""
    if case.spec.anchors_per_cell != (3,) * 5:
        raise NotRun("--heads is not of an FPN with five levels and three anchors a cell")
    size, device = case.image_sizes[0].tolist(), options.device
    rows = 20 if options.dry_run else 1000
    model = maskrcnn_resnet50_fpn(
        weights_backbone=None, min_size=min(size), max_size=max(size), rpn_post_nms_top_n_test=rows
    ).eval()
    fast, images = rpnkit.accelerate(model), [torch.zeros(3, *size, device=device)]
    heads = proposing(case).inputs_on(device)[:2]
    features = OrderedDict(
        (name, torch.randn(1, 256, *logits.shape[2:], device=device))
        for name, logits in zip(("0", "1", "2", "3", "pool"), case.objectness, strict=True)
    )
    background = 6 * torch.eye(91, device=device)[0]  # which lets over a thousand pairs score, as on a crowded photo
    masks = torch.randn(100, 91, 28, 28, device=device)
    networks = {
        "backbone": lambda _: features,
        "rpn.head": lambda _: heads,
        "roi_heads.box_head": lambda pooled: pooled,
        "roi_heads.box_predictor": lambda pooled: (background + 4 * pooled[:, :91, 3, 3], pooled.flatten(1)[:, :364]),
        "roi_heads.mask_head": lambda pooled: pooled,
        "roi_heads.mask_predictor": lambda pooled: masks[: len(pooled)],
    }
    for name, network in networks.items():
        model.get_submodule(name).forward = fast.get_submodule(name).forward = network
    ours, theirs = partial(fast, images), partial(model, images)
    figures = race(ours, theirs, options)
    found = [torch.cat([row["boxes"], row["labels"][:, None]], 1).cpu().numpy() for row in (*ours(), *theirs())]
    agreement = share_in_common(found[:1], found[1:], 0.5)
    figures["detections"] = len(found[0])
    return _judged(figures, agreement, figures["speedup"] >= _STAGES_TARGET, options)


def _launches(case: Case, options: Options) -> dict[str, Any]:
    """Where the time goes, from PyTorch's profiler."""
    ours = _ours(case, options)
    with torch.profiler.profile() as profiler:
        for _ in range(1 if options.dry_run else _REPLAYS):
            ours()
        wait(options)
    events = [event for event in profiler.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA]
    return {"us": {event.key: round(event.device_time, 1) for event in events}}


def _judged(figures: dict[str, Any], agreement: float, fast_enough: bool, options: Options) -> dict[str, Any]:
    verdicts = {"passed": agreement >= LEAST_AGREEMENT, "meets_target": None if options.dry_run else fast_enough}
    return {**figures, "boxes_agree": round(agreement, 4), **verdicts}

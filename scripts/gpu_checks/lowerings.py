"""A whole Mask R-CNN as an engine of each lowering, beside torchvision.

A dry run writes each lowered graph in place of an engine, and runs the plain one, which has no plugins, on the CPU.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rpnkit import runtime
from rpnkit.plugins import build_engine
from rpnkit.plugins.lowerings import LOWERINGS
from scripts.gpu_checks import mask_rcnn
from support.gpu.workload import Check, Options, needs_lowering


def checks(options: Options) -> Iterator[Check]:
    for lowering in LOWERINGS[::-1]:  # a fault in a plugin would spoil the GPU's context for the rest
        yield f"Mask R-CNN, {lowering}", partial(_check, lowering, options)


def _check(lowering: str, options: Options) -> dict[str, Any]:
    needs_lowering(lowering, options)
    path = Path(options.folder, f"mask_rcnn_{lowering}.{'onnx' if options.dry_run else 'plan'}")
    plan, graph = (None, path) if options.dry_run else (path, None)
    shapes: dict[str, Any] = {"image_size": mask_rcnn.PHOTO_SIZE, "max_batch": 1}
    built = build_engine(mask_rcnn.exported(options), plan, lowering=lowering, save_onnx=graph, **shapes)
    figures = {"build_seconds": round(built.seconds, 1)}
    if options.dry_run and lowering != "plain":
        return figures
    with runtime.load(path, options.device) as model:
        return figures | mask_rcnn.check_loaded(model, options)

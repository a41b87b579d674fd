"""ONNX Runtime's CUDA provider: a thousand proposals against the reference, and a whole Mask R-CNN.

A dry run runs the same bodies on the CPU.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import onnxruntime
import torch

from rpnkit import runtime
from rpnkit.workflows.doctor.sample import MODEL
from scripts.gpu_checks import mask_rcnn
from support.cases import SAMPLE, Case, assert_same_proposals, hard_case, read_case
from support.gpu.workload import BASE_SIZE, Check, NotRun, Options, batched, resized


def checks(options: Options) -> Iterator[Check]:
    if not options.dry_run and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise NotRun("this ONNX Runtime has no CUDA provider")
    sample = read_case(SAMPLE)
    real = sample if options.dry_run else resized(sample, BASE_SIZE)
    cases = {
        "real heads": real,
        "batch 4": batched(real, 4),
        "all tied": replace(real, objectness=list(map(torch.zeros_like, real.objectness)), upstream=None),
        # The provider's TopK ranks its own filler above the padding, which only too few boxes bring out.
        "a small image": hard_case(sample.spec, "plain", size=(64, 96)),
        "an empty frame": hard_case(sample.spec, "empty-then-full"),
    }
    for name, case in cases.items():
        yield f"K = {sample.spec.top_k}, {name}", partial(_proposals, case, options)
    yield "Mask R-CNN", partial(_detector, options)


def _proposals(case: Case, options: Options) -> dict[str, Any]:
    with runtime.load(MODEL, options.device, bodies="cuda") as model:
        outputs = model.infer(case.feeds)
    assert_same_proposals([outputs[name] for name in model.spec.output_names], case.expected)
    return {"counts": outputs["counts"].tolist()}


def _detector(options: Options) -> dict[str, Any]:
    with runtime.load(mask_rcnn.exported(options), options.device, bodies="cuda") as model:
        return mask_rcnn.check_loaded(model, options)

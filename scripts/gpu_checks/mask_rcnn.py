"""The whole detector that three sections run, and how each route is held to torchvision.

It is Mask R-CNN ResNet-50 with seeded weights, or in a dry run a narrow one. Such weights magnify rounding, so
gpu_check.py turns TF32 off for torchvision and for us alike.
"""

import copy
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from torch import nn
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.models.detection.image_list import ImageList

from rpnkit import runtime
from scripts.gpu_checks.racing import race
from support import seeded
from support.comparing import Found, count_matches, found, from_runtime
from support.gpu.workload import Options, needs

PHOTO_SIZE = (480, 800)  # resized to 800x1333
PHOTOS = [seeded.photo(*PHOTO_SIZE, seed) for seed in range(3)]
_LEAST_AGREEMENT = 0.95  # a box at a threshold or at the cap may go either way


@cache
def torchvision_model(options: Options) -> nn.Module:
    """On the CPU if this PyTorch has no CUDA, where it still gives the answers."""
    return copy.deepcopy(_on_the_cpu(options)).to(_torch_device(options))


@cache
def _on_the_cpu(options: Options) -> nn.Module:
    """Scaling the weights takes a whole call on the CPU, so the sections share the result."""
    if options.dry_run:
        return seeded.mask_rcnn()
    torch.manual_seed(0)
    model, path = maskrcnn_resnet50_fpn(weights_backbone=None).eval(), Path(options.folder, "mask_rcnn.safetensors")
    if not path.exists():
        save_model(seeded.spread(model), str(path))
    load_model(model, path)
    return model


def exported(options: Options) -> Path:
    """The ONNX file, which the sections share."""
    if not (path := Path(options.folder, "mask_rcnn.onnx")).exists():
        needs("onnxscript", "onnxruntime")
        from rpnkit.export import to_onnx

        to_onnx(_on_the_cpu(options), path, target="cuda")
    return path


def check_module(module: nn.Module, options: Options) -> dict[str, Any]:
    """The time is of a whole call, from a photo on the device to pasted masks there."""
    figures = _agreement(_detect(module, options), options)
    images = _as_tensors(PHOTOS[:1], options)
    return figures | race(partial(module, images), partial(torchvision_model(options), images), options)


def check_loaded(model: runtime.Model, options: Options) -> dict[str, Any]:
    """The time is from the network's input on the host to the outputs there, with no resizing and no pasting."""
    figures = _agreement([from_runtime(detections) for detections in model.detect(PHOTOS, batch_size=1)], options)
    if _torch_device(options) != options.device:
        return figures | {"not_timed": "this PyTorch cannot run torchvision on CUDA"}
    (batch,) = model.preprocess(PHOTOS[:1])
    return figures | race(partial(model.infer, batch.inputs), partial(_infer, batch.inputs, options), options)


def _infer(inputs: dict[str, np.ndarray], options: Options) -> list[torch.Tensor]:
    model, images = torchvision_model(options), torch.from_numpy(inputs["images"]).to(options.device)
    sizes = [(height, width) for height, width in inputs["image_sizes"].tolist()]
    features = model.backbone(images)
    proposals, _ = model.rpn(ImageList(images, sizes), features)
    (detections,), _ = model.roi_heads(features, proposals, sizes)
    return [values.cpu() for values in detections.values()]


def _agreement(ours: list[Found], options: Options) -> dict[str, Any]:
    matched, total = count_matches(ours, _detect(torchvision_model(options), options), stray_pixels=4)
    return {"passed": total > 0 and matched >= _LEAST_AGREEMENT * total, "matched": matched, "detections": total}


def _detect(module: nn.Module, options: Options) -> list[Found]:
    results = [module([image])[0] for image in _as_tensors(PHOTOS, options)]
    return [
        found(*(row[name].cpu() for name in ("boxes", "scores", "labels")), (row["masks"][:, 0] > 0.5).cpu())
        for row in results
    ]


def _as_tensors(photos: list[np.ndarray], options: Options) -> list[torch.Tensor]:
    return [torch.from_numpy(photo).to(_torch_device(options)).permute(2, 0, 1) / 255 for photo in photos]


def _torch_device(options: Options) -> str:
    return options.device if torch.cuda.is_available() else "cpu"

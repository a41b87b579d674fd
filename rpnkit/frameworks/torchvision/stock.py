"""`torchvision:NAME`: one of torchvision's own architectures, shaped to fit a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchvision.models import detection, get_model, list_models
from torchvision.ops import FrozenBatchNorm2d

from rpnkit.errors import InputError, unknown_name
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.frameworks.models import ONE_STAGE_ADVICE
from rpnkit.frameworks.torchvision.settings import change_settings
from rpnkit.spec import limits

_KEYPOINT_SCORES = "roi_heads.keypoint_predictor.kps_score_lowres.bias"
_MASK_LOGITS = "roi_heads.mask_predictor.mask_fcn_logits"


def require_stock_name(name: str) -> None:
    detectors = list_models(detection)
    if name not in detectors:
        raise InputError(unknown_name("torchvision model", name, [known for known in detectors if "rcnn" in known]))
    if "rcnn" not in name:
        raise InputError(f"torchvision's {name} is a one-stage detector. {ONE_STAGE_ADVICE}")


def build_stock(name: str, checkpoint: Checkpoint | None, overrides: Mapping[str, Any]) -> nn.Module:
    """The model `name` with the weights of `checkpoint`, or seeded random ones."""
    overrides = dict(overrides)
    labels = overrides.pop("num_classes", checkpoint.num_labels() if checkpoint else None)
    if labels is not None and not (isinstance(labels, int) and 2 <= labels <= limits.MAX_CLASSES + 1):
        raise InputError(f"num_classes is {labels!r:.40}. It counts the background: 2 to {limits.MAX_CLASSES + 1}.")
    sizes = {"num_classes": labels}
    if checkpoint and name.startswith("keypoint") and _KEYPOINT_SCORES in checkpoint.tensors:
        sizes["num_keypoints"] = checkpoint.tensors[_KEYPOINT_SCORES].numel()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # so that `verify` builds the same random weights as `export` did
        model = get_model(name, weights=None, weights_backbone=None, **sizes)
        if checkpoint:
            _freeze_norms(model, checkpoint)
        change_settings(model, overrides)
        if checkpoint:
            _fit_stem_to_channels(model, checkpoint)
            _fit_mask_predictor(model, checkpoint)
        _fit_head_to_anchors(model.rpn, checkpoint)
    if checkpoint:
        checkpoint.load_into(model)
    return model


def _freeze_norms(model: nn.Module, checkpoint: Checkpoint) -> None:
    """A norm that was frozen in training counted no batches."""
    for name, norm in list(model.named_modules()):
        if isinstance(norm, nn.BatchNorm2d) and f"{name}.num_batches_tracked" not in checkpoint.tensors:
            model.set_submodule(name, FrozenBatchNorm2d(norm.num_features, norm.eps))


def _fit_stem_to_channels(model: Any, checkpoint: Checkpoint) -> None:
    name, stem = next((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d))
    trained = checkpoint.tensors.get(f"{name}.weight")
    if trained is None or trained.ndim != 4 or (channels := trained.shape[1]) == stem.in_channels:
        return
    if {len(model.transform.image_mean), len(model.transform.image_std)} - {1, channels}:
        raise InputError(
            f"{checkpoint.path} was trained on {channels} channel(s), which ImageNet's mean and std do not fit. "
            "Give those of the training, with --set image_mean=[...] and --set image_std=[...]."
        )
    stem.in_channels, stem.weight = channels, nn.Parameter(torch.zeros(stem.out_channels, channels, *stem.kernel_size))


def _fit_mask_predictor(model: Any, checkpoint: Checkpoint) -> None:
    """People often replace only the box predictor, and leave this one with COCO's 91 labels."""
    trained = checkpoint.tensors.get(f"{_MASK_LOGITS}.bias")
    if trained is None or not model.roi_heads.has_mask():
        return
    layer = model.get_submodule(_MASK_LOGITS)
    if layer.out_channels < trained.numel() <= limits.MAX_CLASSES + 1:
        model.set_submodule(_MASK_LOGITS, nn.Conv2d(layer.in_channels, trained.numel(), 1))


def _fit_head_to_anchors(rpn: Any, checkpoint: Checkpoint | None) -> None:
    head, anchors = rpn.head, rpn.anchor_generator.num_anchors_per_location()[0]
    trained = checkpoint.tensors.get("rpn.head.cls_logits.weight") if checkpoint else None
    if checkpoint and trained is not None and trained.ndim and len(trained) != anchors:
        raise InputError(
            f"{checkpoint.path} was trained with {len(trained)} anchors a cell, but the anchors in use give {anchors}. "
            "Give the ones of the training, with --set anchor_sizes=... and --set aspect_ratios=..."
        )
    if anchors != head.cls_logits.out_channels:
        head.cls_logits = nn.Conv2d(head.cls_logits.in_channels, anchors, 1)
        head.bbox_pred = nn.Conv2d(head.bbox_pred.in_channels, 4 * anchors, 1)

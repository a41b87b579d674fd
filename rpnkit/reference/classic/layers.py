"""tf-faster-rcnn's `proposal_layer` and `proposal_target_layer`, for one image a call.

Both take NumPy arrays or tensors. They return what their first argument is, and stay on its device.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rpnkit.errors import InputError
from rpnkit.reference import tuned
from rpnkit.reference.boxes import clip_limits, encode, pairwise_iou
from rpnkit.reference.classic.given_anchors import level_spec
from rpnkit.reference.proposals import select_candidates, suppress_and_merge
from rpnkit.spec import DIALECTS, BoxCoding
from rpnkit.spec.configs.layers import LayerSettings, TrainSettings

_DIALECT = "tf-faster-rcnn"


def proposal_layer(
    rpn_cls_prob: Any,
    rpn_bbox_pred: Any,
    im_info: Any,
    cfg_key: str | bytes,
    feat_stride: Any,
    anchors: Any,
    num_anchors: int,
    settings: LayerSettings | None = None,
) -> tuple[Any, Any]:
    """The proposals, best first; the lower anchor index wins a tie.

    Args:
        rpn_cls_prob: [1, H, W, 2A] probabilities: A of the background, then A of the foreground.
        rpn_bbox_pred: [1, H, W, 4A].
        im_info: the image's height, width and scale.
        cfg_key: "TRAIN" or "TEST".
        feat_stride: unused, as upstream, since `anchors` [H * W * A, 4] are already in place.

    Returns:
        rois: [n, 5] float32, a zero batch index and (x1, y1, x2, y2).
        scores: [n, 1] float32.
    """
    settings = settings or LayerSettings()
    key = cfg_key.decode() if isinstance(cfg_key, bytes) else str(cfg_key)
    if key not in ("TRAIN", "TEST"):
        raise InputError(f"cfg_key is {cfg_key!r}, but must be 'TRAIN' or 'TEST'.")
    phase = settings.train if key == "TRAIN" else settings.test
    scores, deltas, info, placed = _tensors(rpn_cls_prob, rpn_bbox_pred, im_info, anchors)
    per_cell = int(num_anchors)
    if scores.ndim != 4 or (len(scores), scores.shape[3]) != (1, 2 * per_cell):
        raise InputError(
            f"rpn_cls_prob has shape {list(scores.shape)}, but must be [1, H, W, {2 * per_cell}]: one image, "
            f"channels last, two classes for each of {per_cell} anchors."
        )
    _, height, width, _ = scores.shape
    _check_shape("rpn_bbox_pred", deltas, 1, height, width, 4 * per_cell)
    _check_shape("anchors", placed, height * width * per_cell, 4)
    if info.numel() not in (2, 3):
        raise InputError(f"im_info has shape {list(info.shape)}, but must be one image's height, width and scale.")

    counts = (phase.rpn_pre_nms_top_n, phase.rpn_post_nms_top_n)
    spec = level_spec(_DIALECT, *counts, phase.rpn_nms_thresh, nms_inclusive=not settings.use_gpu_nms)
    # The stages only compare scores, so the probabilities can stand in for logits.
    heads = scores[0, :, :, per_cell:].permute(2, 0, 1), deltas[0].permute(2, 0, 1)
    limits = clip_limits(info.flatten()[:2], spec.coding)
    boxes, kept = suppress_and_merge(
        spec, [select_candidates(spec, *heads, placed.__getitem__, limits)], tuned.suppress
    )
    return _like(rpn_cls_prob, _with_batch_index(boxes), kept[:, None])


def proposal_target_layer(
    rpn_rois: Any,
    rpn_scores: Any,
    gt_boxes: Any,
    num_classes: int,
    settings: LayerSettings | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Any, ...]:
    """Draw B = `settings.train.batch_size` RoIs, foreground first, with the box head's targets.

    Args:
        rpn_rois: [R, 5], with `rpn_scores` [R] or [R, 1], from `proposal_layer`.
        gt_boxes: [G, 5], a box and its class from 1 on. With none, every RoI is background.
        num_classes: C, the background included.
        generator: the source of the draw; None is PyTorch's global one.

    Returns:
        rois [B, 5], scores [B], labels [B, 1], and targets, inside weights and outside weights [B, 4C]; all float32.
    """
    train = (settings or LayerSettings()).train
    rois, scores, truth = _tensors(rpn_rois, rpn_scores, gt_boxes)
    truth, scores, classes = truth if truth.numel() else truth.reshape(0, 5), scores.flatten(), int(num_classes)
    _check_shape("rpn_rois", rois, len(scores), 5)
    _check_shape("gt_boxes", truth, len(truth), 5)
    if (wrong := (truth[:, 4] != truth[:, 4].round().clamp(1, classes - 1))).any():
        raise InputError(
            f"gt_boxes has the class {truth[wrong][0, 4]:g}, but with num_classes = {classes}, which counts the "
            f"background, classes run from 1 to {classes - 1}."
        )
    if train.use_gt:
        rois = torch.cat([rois, _with_batch_index(truth[:, :4])])
        scores = torch.cat([scores, scores.new_zeros(len(truth))])

    # 1. Match and draw.
    matches, foreground, background = match_rois(rois[:, 1:], truth[:, :4], train)
    foreground, background = sample_rois(foreground, background, train, generator)
    drawn, matched = torch.cat([foreground, background]), truth[matches[foreground]]
    # 2. Each foreground row has a label, and a target in that label's four columns.
    labels = rois.new_zeros(len(drawn), 1)
    labels[: len(matched), 0] = matched[:, 4]
    targets, inside = (rois.new_zeros(len(drawn), classes, 4) for _ in range(2))
    cells = (torch.arange(len(matched), device=rois.device), matched[:, 4].long())
    targets[cells] = encode(rois[foreground, 1:], matched[:, :4], _target_coding(train))
    inside[cells] = inside.new_tensor(train.bbox_inside_weights)
    outputs = targets.flatten(1), inside.flatten(1), (inside > 0).flatten(1).float()
    return _like(rpn_rois, rois[drawn], scores[drawn], labels, *outputs)


def match_rois(rois: Tensor, truth: Tensor, train: TrainSettings) -> tuple[Tensor, Tensor, Tensor]:
    """Each of `rois` [R, 4]'s best box in `truth` [G, 4], the first on a tie; and the indices of the two pools."""
    everything = torch.arange(len(rois), device=rois.device)
    if not len(truth):
        return everything, everything[:0], everything
    overlaps, matches = pairwise_iou(rois.double(), truth.double(), 1).nan_to_num(0).max(1)
    is_background = (overlaps >= train.bg_thresh_lo) & (overlaps < train.bg_thresh_hi)
    return matches, everything[overlaps >= train.fg_thresh], everything[is_background]


def sample_rois(
    foreground: Tensor, background: Tensor, train: TrainSettings, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """`train.batch_size` members of the two pools, uniformly; with replacement only from a pool that is too small."""
    if not len(foreground) and not len(background):
        raise InputError(
            f"No RoI is foreground (IoU >= {train.fg_thresh}) or background ({train.bg_thresh_lo} <= IoU < "
            f"{train.bg_thresh_hi}), so there is nothing to sample. Set bg_thresh_lo to 0, or use_gt to True."
        )
    share = min(round(train.fg_fraction * train.batch_size), len(foreground))
    wanted = share if len(background) else train.batch_size
    return _draw(foreground, wanted, generator), _draw(background, train.batch_size - wanted, generator)


def _draw(pool: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    device = pool.device if generator is None else generator.device
    if count <= len(pool):
        return pool[torch.randperm(len(pool), generator=generator, device=device)[:count].to(pool.device)]
    return pool[torch.randint(len(pool), (count,), generator=generator, device=device).to(pool.device)]


def _target_coding(train: TrainSettings) -> BoxCoding:
    if not train.bbox_normalize_targets_precomputed:
        return BoxCoding(DIALECTS[_DIALECT])
    x, y, w, h = (1 / std for std in train.bbox_normalize_stds)
    return BoxCoding(DIALECTS[_DIALECT], (x, y, w, h), train.bbox_normalize_means)


def _tensors(*values: Any) -> list[Tensor]:
    """As float32, on the device of the first. Arrays are copied, as they may be read-only or reversed."""
    device = values[0].device if isinstance(values[0], Tensor) else "cpu"
    tensors = (v if isinstance(v, Tensor) else torch.from_numpy(np.array(v, np.float32)) for v in values)
    return [tensor.to(device, torch.float32) for tensor in tensors]


def _like(given: Any, *tensors: Tensor) -> Any:
    return tensors if isinstance(given, Tensor) else tuple(tensor.detach().numpy() for tensor in tensors)


def _with_batch_index(boxes: Tensor) -> Tensor:
    return torch.nn.functional.pad(boxes, (1, 0))


def _check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise InputError(f"{name} has shape {list(tensor.shape)}, but must be {list(shape)}.")

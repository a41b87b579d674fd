"""The proposal stage with no shortcut: decode everything, sort everything, and compare box by box."""

import math

import numpy as np
import torch

from rpnkit.reference.boxes import decode
from rpnkit.reference.rows import pad_rows


def propose(spec, objectness, deltas, image_sizes):
    per_image = []
    for image, size in enumerate(image_sizes.tolist()):
        found = []
        for level in range(spec.levels):
            rows = _candidates(spec, level, objectness, deltas[level][image], image, size)
            found += greedy_nms(rows, spec.iou_threshold, spec.rules.iou_offset)[: spec.level_cap]
        per_image.append(sorted(found, key=lambda row: -row[0])[: spec.output_size])
    boxes = [torch.tensor(np.array([box for _, box in rows], np.float32)).reshape(-1, 4) for rows in per_image]
    scores = [torch.tensor([logit for logit, _ in rows]).sigmoid() for rows in per_image]
    padded, counts = pad_rows(boxes, spec.output_size)
    return padded, pad_rows(scores, spec.output_size)[0], counts


def _candidates(spec, level, objectness, deltas, image, size):
    rules, (_, per_cell, rows, columns) = spec.rules, objectness[level].shape
    step_y = step_x = spec.strides[level]
    if rules.strides_from_grid:
        step_y, step_x = (
            a * spec.strides[0] // b for a, b in zip(objectness[0].shape[2:], (rows, columns), strict=True)
        )
    shifts = torch.tensor([[x * step_x, y * step_y] * 2 for y in range(rows) for x in range(columns)])
    anchors = (shifts[:, None] + torch.from_numpy(spec.cell_anchors(level))).reshape(-1, 4)
    raw = decode(anchors, deltas.permute(1, 2, 0).reshape(-1, 4), spec.coding).numpy()
    logits = [-math.inf if math.isnan(v) else v for v in objectness[level][image].permute(1, 2, 0).flatten().tolist()]
    order = sorted(range(rows * columns * per_cell), key=lambda i: -logits[i])
    kept = []
    for i in order[: spec.top_k] if rules.top_k == "first" else order:
        if logits[i] == -math.inf or np.isnan(raw[i]).any():
            continue
        if rules.drops_non_finite and not np.isfinite([logits[i], *raw[i]]).all():
            continue
        box = np.clip(raw[i], 0, np.float32([size[1], size[0]] * 2) - rules.pixel_offset)
        side = min(box[2:] - box[:2] + np.float32(rules.pixel_offset))
        if {None: True, ">": side > spec.min_size, ">=": side >= spec.min_size}[rules.size_test]:
            kept.append((logits[i], box))
    return kept[: spec.top_k]


def greedy_nms(rows, threshold, offset=0):
    kept = []
    for score, box in rows:
        if threshold is None or not any(_iou(box, other, offset) > threshold for _, other in kept):
            kept.append((score, box))
    return kept


def _iou(a, b, offset):
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + offset, 0).prod()
    return shared and shared / ((a[2:] - a[:2] + offset).prod() + (b[2:] - b[:2] + offset).prod() - shared)

"""The reference's entry for each operation. Another PyTorch backend supplies faster functions of the same form.

An entry takes its step and that step's inputs, and returns the step's outputs in order. Between the stages, a head
sees "packed" rows: here the real rows of all images, one after another.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rpnkit.reference.cascade import class_probabilities, mean_of, refine_boxes
from rpnkit.reference.detections import select_detections
from rpnkit.reference.pooling import multi_level_roi_align
from rpnkit.reference.proposals import propose
from rpnkit.reference.rows import pack_rows, unpack_rows
from rpnkit.spec import Backend, Step

Entry = Callable[..., Sequence[Any]]


def run_network(step: Step, network: nn.Module, *inputs: Any) -> Sequence[Any]:
    """The one operation whose entry is also given a module."""
    outputs = network(*inputs)
    return [outputs] if len(step.outputs) == 1 else outputs


def proposing(function: Callable[..., Any]) -> Entry:
    """The entry for a `function` of the form of `reference.propose`."""

    def entry(step: Step, objectness: Any, deltas: Any, image_sizes: Tensor, images: Tensor | None = None) -> Any:
        padded_size = None if images is None else (images.shape[2], images.shape[3])
        return function(step.spec, objectness, deltas, image_sizes, padded_size)

    return entry


def pooling(function: Callable[..., Tensor]) -> Entry:
    """The entry for a `function` of the form of `reference.multi_level_roi_align`."""

    def entry(step: Step, features: Sequence[Tensor], boxes: Tensor, counts: Tensor) -> list[Tensor]:
        return [function(step.spec, [features[level] for level in step.spec.features], boxes, counts)]

    return entry


def selecting(function: Callable[..., Any]) -> Entry:
    """The entry for a `function` of the form of `reference.select_detections`."""
    return lambda step, *inputs: function(step.spec, *inputs)


def padding(unpack: Callable[[Tensor, Tensor, int], Tensor]) -> Entry:
    """The entry that gives a head's packed output a float32 row for each of `boxes` [N, R, 4]."""
    return lambda step, packed, boxes, counts: [unpack(packed.float(), counts, boxes.shape[1])]


def picking(pack: Callable[[Tensor, Tensor], Tensor], unpack: Callable[[Tensor, Tensor, int], Tensor]) -> Entry:
    """The entry from packed logits [rows, labels or 1, M, M] to probabilities [N, D, M, M] for each box's label.

    The probabilities of several heads are averaged.
    """

    def entry(step: Step, *inputs: Tensor) -> list[Tensor]:
        *heads, labels, counts = inputs
        rows = torch.arange(heads[0].shape[0], device=labels.device)
        packed_labels = pack(labels, counts).long() if any(logits.shape[1] > 1 for logits in heads) else None
        chosen = [logits[rows, packed_labels] if logits.shape[1] > 1 else logits[:, 0] for logits in heads]
        return [unpack(mean_of(*(logits.float().sigmoid() for logits in chosen)), counts, labels.shape[1])]

    return entry


REFERENCE: Backend[Entry] = Backend(
    "the reference",
    {
        "network": run_network,
        "propose": proposing(propose),
        "roi_align": pooling(multi_level_roi_align),
        "pad_rows": padding(unpack_rows),
        "refine_boxes": lambda step, *inputs: [refine_boxes(step.spec, *inputs)],
        "class_scores": lambda step, *inputs: [class_probabilities(step.spec, *inputs)],
        "select_detections": selecting(select_detections),
        "pick_class": picking(pack_rows, unpack_rows),
    },
)

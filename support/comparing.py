"""Photos, and a comparison of detections that shares no code with `rpnkit verify`."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from rpnkit import runtime
from support.cases import shared


class Found(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    masks: np.ndarray | None  # [n, H, ceil(W / 8)], packed bits


def found(boxes, scores, labels, masks=None):
    """`masks` are bool [n, H, W]."""
    packed = None if masks is None else np.packbits(np.asarray(masks), axis=-1)
    return Found(np.asarray(boxes), np.asarray(scores), np.asarray(labels), packed)


def from_runtime(detections):
    masks = None if detections.box_masks is None else detections.full_masks()
    return found(detections.boxes, detections.scores, detections.labels, masks)


def through_the_reference(source, photo):
    """The adapter's networks between the plain stages, with the runtime's own pre- and post-processing."""
    (batch,) = runtime.preprocess(source.spec, [photo])
    with torch.no_grad():
        outputs = source.detector(*map(torch.from_numpy, batch.inputs.values()))
    by_name = {name: t.numpy() for name, t in zip(source.spec.output_names, outputs, strict=True)}
    return from_runtime(runtime.postprocess(source.spec, batch, by_name)[0])


@cache
def coco_photos():
    return [np.array(Image.open(path).convert("RGB")) for path in sorted(shared("coco/images").glob("*.jpg"))]


def portrait():
    """A real photo that needs no test data, since it comes with matplotlib."""
    from matplotlib.cbook import get_sample_data

    return Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))


def portraits():
    """It cut to 240x320, and shrunk to 333x250."""
    return [np.array(view) for view in (portrait().crop((100, 100, 420, 340)), portrait().resize((250, 333)))]


def resized(index, height, width):
    return np.array(Image.fromarray(coco_photos()[index]).resize((width, height)))


def odd_photos():
    """The blank frame shares its shape, and so its batch, with its two neighbours."""
    frames = [resized(6, 301, 777), np.zeros((301, 777, 3), np.uint8), resized(9, 301, 777)]
    return [resized(13, 97, 61), *frames, resized(16, 1080, 1920)]


def assert_match(actual, expected, least=0.99, *limits, **tolerances):
    """At least the share `least` of the detections, over lists of `Found`, pair off within the tolerances."""
    matched, total = count_matches(actual, expected, *limits, **tolerances)
    assert total >= 5, "too few detections to prove anything"
    assert matched >= least * total, f"{matched} of {total} detections match"


def count_matches(actual, expected, pixels=0.5, score=0.002, mask_iou=0.99, stray_pixels=0):
    """How many detections pair off, and of how many. `stray_pixels` of a mask may differ however small it is."""
    matched = total = 0
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.masks is None) == (theirs.masks is None)
        close = (
            (np.abs(ours.boxes[:, None] - theirs.boxes).max(2, initial=0) <= pixels)
            & (np.abs(ours.scores[:, None] - theirs.scores) <= score)
            & (ours.labels[:, None] == theirs.labels)
        )
        for row, partners in enumerate(close):
            if partners.any():
                close[:, partner := partners.argmax()] = False
                matched += ours.masks is None or _overlap(
                    ours.masks[row], theirs.masks[partner], mask_iou, stray_pixels
                )
        total += max(close.shape)
    return matched, total


def _overlap(first, second, least_iou, stray_pixels):
    assert first.shape == second.shape
    differing, union = (int(np.unpackbits(bits).sum()) for bits in (first ^ second, first | second))
    return differing <= max((1 - least_iou) * union, stray_pixels)

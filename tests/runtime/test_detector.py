"""The small trained Mask R-CNN through `detect`, beside torchvision on each photo alone."""

import numpy as np
import pytest
import torch
from PIL import Image

from rpnkit.runtime import load
from rpnkit.runtime.photos import find_photos, read_photo
from support.cases import shared, small_detector
from support.models import exported_detector


@pytest.fixture(scope="module")
def model():
    with load(exported_detector(), threads=1) as loaded:
        yield loaded


def coco_photos():
    return [read_photo(photo.path) for photo in find_photos([shared("coco/images")])]


def resized(photo, height, width):
    return np.array(Image.fromarray(photo).resize((width, height)))


def odd_photos():
    first, second, third, *_ = coco_photos()
    blank = np.zeros((1080, 1920, 3), np.uint8)
    wide = [resized(second, 1080, 1920), blank, resized(third, 1080, 1920)]
    return [resized(first, 97, 61), *wide, resized(first, 301, 777)]


def count_matches(found, expected):
    """How many of torchvision's detections have a partner of their own, mask included."""
    boxes, scores, labels = (expected[key].numpy() for key in ("boxes", "scores", "labels"))
    close = (abs(boxes[:, None] - found.boxes).max(axis=2) <= 0.5) & (labels[:, None] == found.labels)
    close &= abs(scores[:, None] - found.scores) <= 0.002
    masks, matched = found.full_masks(), set()
    for theirs, ours in np.argwhere(close):
        wanted = expected["masks"][theirs, 0].numpy() > 0.5
        if (wanted != masks[ours]).sum() <= 0.01 * wanted.sum():
            matched.add(ours)
    return len(matched)


@pytest.mark.parametrize("photos", [odd_photos, pytest.param(coco_photos, marks=pytest.mark.slow)])
def test_detections_and_masks_are_torchvisions(model, photos):
    original, photos, matched, total = small_detector().mask_rcnn(), photos(), 0, 0
    for photo, found in zip(photos, model.detect(photos, batch_size=3), strict=True):
        with torch.no_grad():
            [expected] = original([torch.from_numpy(photo).permute(2, 0, 1) / 255])
        matched += count_matches(found, expected)
        total += max(len(found), len(expected["boxes"]))
    assert total > 100 and matched >= 0.99 * total


@pytest.mark.parametrize(("count", "batch_size"), [(3, 3), pytest.param(23, 8, marks=pytest.mark.slow)])
def test_the_batch_size_changes_no_bit_of_a_result(model, count, batch_size):
    photos = [resized(photo, 480, 610 + n) for n, photo in enumerate(coco_photos()[:count])]  # all pad to 480x640
    photos[1] = np.zeros_like(photos[1])
    assert len(model.preprocess(photos, batch_size)[0].positions) == batch_size
    for alone, batched in zip(model.detect(photos, 1), model.detect(photos, batch_size), strict=True):
        for part in ("boxes", "scores", "labels", "box_masks"):
            np.testing.assert_array_equal(getattr(alone, part), getattr(batched, part))

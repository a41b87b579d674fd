"""A Mask R-CNN through `detect`, beside torchvision on each photo alone."""

import numpy as np
import pytest
import torch

from rpnkit.runtime import load
from rpnkit.runtime.photos import find_photos, read_photo
from support import seeded
from support.cases import shared, small_detector
from support.models import exported_detector, exported_seeded


@pytest.fixture(scope="module")
def model():
    with load(exported_seeded(), threads=1) as loaded:
        yield loaded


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


def assert_torchvisions(model, original, photos):
    matched, total = 0, 0
    for photo, found in zip(photos, model.detect(photos, batch_size=3), strict=True):
        with torch.no_grad():
            [expected] = original([torch.from_numpy(photo).permute(2, 0, 1) / 255])
        matched += count_matches(found, expected)
        total += max(len(found), len(expected["boxes"]))
    assert total > 100 and matched >= 0.99 * total


def test_detections_and_masks_are_torchvisions(model):
    sizes = [(97, 61), (540, 960), (540, 960), (301, 777)]
    photos = [seeded.photo(*size, seed=seed) for seed, size in enumerate(sizes)]
    assert_torchvisions(model, seeded.mask_rcnn(), photos)


@pytest.mark.slow
def test_a_trained_model_matches_on_real_photos():
    photos = [read_photo(photo.path) for photo in find_photos([shared("coco/images")])]
    with load(exported_detector(), threads=1) as model:
        assert_torchvisions(model, small_detector().mask_rcnn(), photos)


@pytest.mark.parametrize(("count", "batch_size"), [(3, 3), (11, 8)])
def test_the_batch_size_changes_no_bit_of_a_result(model, count, batch_size):
    photos = [seeded.photo(240, 305 + seed, seed) for seed in range(count)]  # all pad to 192x256
    photos[1] = np.zeros_like(photos[1])
    assert len(model.preprocess(photos, batch_size)[0].positions) == batch_size
    for alone, batched in zip(model.detect(photos, 1), model.detect(photos, batch_size), strict=True):
        for part in ("boxes", "scores", "labels", "box_masks"):
            np.testing.assert_array_equal(getattr(alone, part), getattr(batched, part))

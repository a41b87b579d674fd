import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from torch.nn import functional
from torchvision.models.detection.roi_heads import paste_masks_in_image

from rpnkit.errors import InputError
from rpnkit.reference.masks import paste_masks
from rpnkit.runtime import Detections

ROUNDING = 2e-5  # float32 coordinates and weights move a probability by less, so only such pixels may differ


def random_detections(size, rule, kind, count=60, side=28):
    random = np.random.default_rng(0)
    height, width = size
    # Boxes from a fraction of a pixel to the whole photo, many of them on its borders.
    centres = random.uniform(0, (width, height), (count, 2))
    halves = np.exp(random.uniform(-2, np.log(max(size)), (count, 2)))
    boxes = np.hstack([centres - halves, centres + halves]).clip(0, (width, height) * 2).astype(np.float32)
    boxes[0] = 0, 0, width, height
    coarse = torch.from_numpy(random.normal(0, 3, (count, 1, 5, 5)).astype(np.float32))
    masks = {
        "blobs": functional.interpolate(coarse, size=side, mode="bicubic").sigmoid()[:, 0].numpy(),
        "noise": random.random((count, side, side), np.float32),
        "full": np.ones((count, side, side), np.float32),
        "empty": np.zeros((count, side, side), np.float32),
    }[kind]
    return Detections(boxes, np.ones(count, np.float32), np.ones(count, np.int32), size, {"masks": masks}, rule)


def probabilities(found):
    masks, boxes = torch.from_numpy(found.box_masks)[:, None], torch.from_numpy(found.boxes)
    if found.mask_paste == "resize":
        return paste_masks_in_image(masks, boxes, found.photo_size)[:, 0].numpy()
    y, x = torch.meshgrid(*(torch.arange(side) + 0.5 for side in found.photo_size), indexing="ij")
    low, high = boxes[:, None, None, :2], boxes[:, None, None, 2:]
    grid = (torch.stack([x, y], dim=-1) - low) / (high - low) * 2 - 1
    return functional.grid_sample(masks, grid, align_corners=False)[:, 0].numpy()


@pytest.mark.parametrize("kind", ["blobs", "noise", "full", "empty"])
@pytest.mark.parametrize("size", [(97, 61), (150, 420), (1, 9)])
@pytest.mark.parametrize("rule", ["resize", "sample"])
def test_masks_are_pasted_as_the_framework_does_and_encoded_as_pycocotools_does(rule, size, kind):
    found = random_detections(size, rule, kind)
    masks, expected = found.full_masks(), probabilities(found)
    assert masks.dtype == bool
    assert not ((masks != (expected > 0.5)) & (abs(expected - 0.5) > ROUNDING)).any()
    for index, rle in enumerate(coco_mask.encode(np.asfortranarray(masks.transpose(1, 2, 0), np.uint8))):
        assert found.rle(index) == {"size": list(size), "counts": rle["counts"].decode()}


@pytest.mark.parametrize(("rule", "kept"), [("resize", False), ("sample", True)])
def test_exactly_one_half_is_inside_only_when_sampling(rule, kept):
    masks, boxes = np.full((1, 28, 28), 0.5, np.float32), np.array([[10, 10, 90, 90]], np.float32)
    assert Detections(boxes, [1], [1], (100, 100), {"masks": masks}, rule).full_masks()[0, 50, 50] == kept


def test_a_box_with_no_width_takes_the_middle_of_its_mask_as_in_mmdetection():
    masks, boxes = np.zeros((1, 28, 28), np.float32), np.float32([[20, 10, 20, 38]])
    masks[0, 4:12, 13:15] = 1
    crop, corner = Detections(boxes, [1], [1], (50, 50), {"masks": masks}, "sample").cropped_mask(0)
    assert (crop.shape, crop.all(), corner) == ((8, 2), True, (14, 19))


@pytest.mark.parametrize("rule", ["resize", "sample"])
def test_the_reference_pastes_the_same_masks(rule):
    found = random_detections((97, 61), rule, "blobs")
    pasted = paste_masks(rule, torch.from_numpy(found.box_masks), torch.from_numpy(found.boxes), (97, 61)).numpy()
    assert not ((found.full_masks() != (pasted > 0.5)) & (abs(pasted - 0.5) > ROUNDING)).any()


def test_a_crop_is_tight():
    found = random_detections((150, 420), "resize", "blobs")
    for index, full in enumerate(found.full_masks()):
        crop, (top, left) = found.cropped_mask(index)
        assert crop.sum() == full.sum()
        assert [left, top, *crop.shape[::-1]] == coco_mask.toBbox(found.rle(index)).tolist()


def test_long_runs_in_a_large_photo_decode():
    boxes = np.array([[5000, 3000, 5900, 3990]], np.float32)
    found = Detections(boxes, [1], [1], (4000, 6000), {"masks": np.ones((1, 28, 28), np.float32)}, "sample")
    assert coco_mask.toBbox(found.rle(0)).tolist() == [5000, 3000, 900, 990]


def test_no_detections_give_no_masks_and_no_mask_head_gives_an_error():
    nothing = np.zeros((0, 4), np.float32), np.zeros(0), np.zeros(0), (5, 7)
    found = Detections(*nothing, {"masks": np.zeros((0, 28, 28), np.float32)})
    assert (found.full_masks().shape, found.rles()) == ((0, 5, 7), [])
    with pytest.raises(InputError, match="no mask head"):
        Detections(*nothing).full_masks()

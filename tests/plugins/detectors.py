"""Inputs for the small detector, and the comparison of two of its runs."""

import numpy as np
from PIL import Image

from rpnkit.runtime import read_spec
from support.cases import shared


def photo_feeds(path, size=(224, 288)):
    """Two photos with a blank frame between them. The last is narrower than the batch."""
    recipe = read_spec(path).preprocess
    images, sizes = np.zeros((3, 3, *size), np.float32), np.int32([size, size, (size[0], size[1] - 45)])
    for position, photo in zip((0, 2), sorted(shared("coco").rglob("*.jpg"))[1:], strict=False):
        height, width = sizes[position].tolist()
        pixels = np.asarray(Image.open(photo).convert("RGB").resize((width, height))) * recipe.pixel_scale
        images[position, :, :, :width] = ((pixels - recipe.mean) / recipe.std).transpose(2, 0, 1)
    return {"images": images, "image_sizes": sizes}


def assert_same_detections(actual, expected):
    """Within what pooling in another order of summation does to the heads."""
    boxes, scores, labels, counts, masks = actual
    assert expected[3].sum() > 10
    np.testing.assert_array_equal(counts, expected[3])
    np.testing.assert_array_equal(labels, expected[2])
    np.testing.assert_allclose(boxes, expected[0], rtol=0, atol=1e-2)
    np.testing.assert_allclose(scores, expected[1], rtol=0, atol=1e-4)
    np.testing.assert_allclose(masks, expected[4], rtol=0, atol=1e-3)

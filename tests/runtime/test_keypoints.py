import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.detection.roi_heads import heatmaps_to_keypoints
from torchvision.models.detection.transform import resize_boxes, resize_keypoints

from rpnkit import runtime
from rpnkit.runtime import keypoints
from rpnkit.runtime.jobs.drawing import draw_detections
from tests.cli.running import rpnkit
from tests.runtime.specs import end_to_end_toy, keypoint_spec, toy_detector

PHOTO = np.full((192, 256, 3), 200, np.uint8)


def maps_and_boxes(height, width, count=40):
    random = np.random.default_rng(0)
    centres = random.uniform(0, (width, height), (count, 2))
    halves = np.exp(random.uniform(-2, np.log(width), (count, 2)))
    boxes = np.hstack([centres - halves, centres + halves]).clip(0, (width, height) * 2).astype(np.float32)
    boxes[0] = 0, 0, width, height
    return random.normal(0, 2, (count, 3, 56, 56)).astype(np.float32), boxes


@pytest.mark.parametrize("photo_size", [(301, 777), (97, 61), (1080, 1920), (427, 641)])
def test_keypoints_are_torchvisions(photo_size):
    resized = (103, 161)
    maps, boxes = maps_and_boxes(*resized)
    points, scores = heatmaps_to_keypoints(torch.from_numpy(maps), torch.from_numpy(boxes))
    in_photo = resize_boxes(torch.from_numpy(boxes), resized, photo_size).numpy()
    found = keypoints.decode_in_photo(maps, in_photo, photo_size, resized, "visible")
    np.testing.assert_allclose(found.points, resize_keypoints(points, resized, photo_size), rtol=0, atol=1e-3)
    np.testing.assert_allclose(found.scores, scores, rtol=0, atol=1e-3)  # torch's places are float32


def test_detectron2s_third_value_is_the_peak_over_the_sum_of_the_small_map():
    maps, boxes = maps_and_boxes(103, 161)
    points, logits = heatmaps_to_keypoints(torch.from_numpy(maps), torch.from_numpy(boxes))
    found = keypoints.decode(maps, boxes, "scored")
    np.testing.assert_allclose(found.points[..., :2], points[..., :2], rtol=0, atol=1e-4)
    np.testing.assert_allclose(found.points[..., 2], np.exp(logits.numpy()) / np.exp(maps).sum(axis=(2, 3)), rtol=1e-3)


@pytest.mark.parametrize("write", [toy_detector, end_to_end_toy])
@pytest.mark.parametrize(("dialect", "shift"), [("torchvision", 0), ("detectron2", 0.5)])
def test_run_writes_keypoints_as_the_framework_does(tmp_path, write, dialect, shift):
    path = write(tmp_path / "toy.onnx", keypoint_spec(dialect))
    Image.fromarray(PHOTO).save(tmp_path / "1.png")
    assert rpnkit("run", path, tmp_path / "1.png", "-o", tmp_path / "results.json").status == 0
    [row] = json.loads((tmp_path / "results.json").read_text())
    with runtime.load(path) as model:
        [found], [nothing] = model.detect([PHOTO]), model.detect([PHOTO], min_score=1)
    # The box is 128x96 at (64, 48), so a cell of the map is 16x12, and one of the network's pixels is 2x2.
    np.testing.assert_allclose(found.keypoints[0, :, :2], [[64 + 24, 48 + 30], [64 + 104, 48 + 66]], rtol=0, atol=1)
    assert row["keypoints"] == pytest.approx((found.keypoints[0] - [shift, shift, 0]).ravel().tolist())
    assert (row["keypoints"][2] == 1) == (dialect == "torchvision")
    assert (nothing.keypoints.shape, nothing.keypoint_scores.shape) == ((0, 2, 3), (0, 2))


def test_each_keypoint_is_drawn_in_its_own_colour(tmp_path):
    with runtime.load(toy_detector(tmp_path / "toy.onnx", keypoint_spec())) as model:
        [found] = model.detect([PHOTO])
    picture = draw_detections(model.spec, PHOTO, found)
    places = [*found.keypoints[0, :, :2].astype(int), (128, 96)]
    assert len({tuple(picture[y, x]) for x, y in places}) == 3

"""Keypoints and other pixels, against torchvision's own call."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models import get_model
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

import rpnkit
from rpnkit import runtime
from rpnkit.errors import InputError
from rpnkit.export import to_onnx
from rpnkit.frameworks import load_source
from support import field_models
from support.comparing import assert_match, from_runtime, portraits, through_the_reference
from support.field_models import WIDTH, detector, stem
from support.tiny import as_image, from_torchvision, predict

PHOTOS = portraits()


def with_keypoints():
    model = detector(stem())
    heads = model.roi_heads
    heads.keypoint_roi_pool = MultiScaleRoIAlign(["0"], 7, 2)
    heads.keypoint_head, heads.keypoint_predictor = KeypointRCNNHeads(WIDTH, (8,)), KeypointRCNNPredictor(8, 5)
    return model.eval()


def assert_same_keypoints(found, result):
    np.testing.assert_allclose(found.boxes, result["boxes"], atol=0.05)
    np.testing.assert_allclose(found.keypoint_scores, result["keypoints_scores"], atol=1e-4)
    # Rounding may choose another cell of the same height, as the scores above show it to be.
    assert (np.abs(found.keypoints - result["keypoints"].numpy()).max(2) < 0.05).mean() > 0.99


@torch.no_grad()
def test_keypoints_are_torchvisions_in_the_reference_and_accelerated():
    model, images = with_keypoints(), [as_image(photo) for photo in PHOTOS]
    expected, actual = model(images), rpnkit.accelerate(model)(images)
    assert [list(result) for result in actual] == [list(result) for result in expected] and len(actual[0]["boxes"]) > 20
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.01)
    assert_same_keypoints(load_source(model).detect(PHOTOS[0]), model(images[:1])[0])


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.usefixtures("cpu_bodies_only")
def test_keypoints_are_torchvisions_in_the_exported_file(tmp_path):
    model = with_keypoints()
    to_onnx(model, tmp_path / "model.onnx")
    with runtime.load(tmp_path / "model.onnx") as exported:
        for found, photo in zip(exported.detect(PHOTOS), PHOTOS, strict=True):
            assert_same_keypoints(found, model([as_image(photo)])[0])


@pytest.mark.slow
def test_a_stock_name_takes_its_keypoints_and_channels_from_the_checkpoint(tmp_path):
    name, path = "keypointrcnn_resnet50_fpn", tmp_path / "last.pth"
    model = get_model(name, weights_backbone=None, num_keypoints=5)
    model.backbone.body.conv1 = nn.Conv2d(4, 64, 7, 2, 3, bias=False)
    torch.save(model.state_dict(), path)
    with pytest.raises(InputError, match=r"trained on 4 channel\(s\).*--set image_mean"):
        load_source(f"torchvision:{name}", path)
    source = load_source(f"torchvision:{name}", path, {"image_mean": [0.5] * 4, "image_std": [0.25] * 4})
    assert (source.spec.preprocess.channels, source.spec.extra_outputs) == (4, ["keypoints"])
    assert source.detector.keypoint_head[1].out_channels == 5


@pytest.mark.slow
def test_a_stock_mask_predictor_may_keep_cocos_labels(tmp_path):
    name, path = "maskrcnn_resnet50_fpn", tmp_path / "last.pth"
    model = get_model(name, weights_backbone=None)
    model.roi_heads.box_predictor = FastRCNNPredictor(1024, 3)
    torch.save(model.state_dict(), path)
    source = load_source(f"torchvision:{name}", path)
    assert source.spec.detections.num_classes == 2
    torch.testing.assert_close(source.original.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def with_channels(photo, channels):
    return np.dstack([photo, photo[::-1]])[..., :channels].copy()


@pytest.mark.parametrize(
    ("build", "channels"), [(field_models.one_value_mean, 3), (field_models.grey, 1), (field_models.four_channels, 4)]
)
def test_any_number_of_channels_gives_torchvisions_boxes(build, channels):
    model, photo = build(), with_channels(PHOTOS[0], channels)
    source, truth = load_source(model), predict(model, [photo])
    assert_match([through_the_reference(source, photo)], truth, pixels=0.05)
    assert_match([through_the_reference(source, photo.astype(np.uint16) * 257)], truth, pixels=0.05)
    assert_match([from_runtime(source.detect(photo))], truth, 1, 0, 0)
    assert_match(predict(rpnkit.accelerate(model), [photo]), truth, pixels=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("build", "channels"), [(field_models.grey, 1), (field_models.four_channels, 4)])
@pytest.mark.usefixtures("cpu_bodies_only")
def test_any_number_of_channels_exports(build, channels, tmp_path):
    model, photos = build(), [with_channels(photo, channels) for photo in PHOTOS]
    to_onnx(model, tmp_path / "model.onnx", end_to_end=channels == 4)
    with runtime.load(tmp_path / "model.onnx") as exported:
        assert_match([from_runtime(found) for found in exported.detect(photos)], predict(model, photos), pixels=0.05)


@pytest.mark.parametrize(
    ("mean", "photo", "overrides", "assumed"),
    [
        (120, PHOTOS[0], {}, {"pixel_range": "255"}),
        (1900, PHOTOS[0].astype(np.uint16) * 16, {}, {"pixel_range": "raw"}),
        (200, PHOTOS[0].astype(np.uint16) * 2, {"pixel_range": "raw"}, {}),
    ],
)
@torch.no_grad()
def test_a_model_with_a_large_mean_takes_the_stored_values(mean, photo, overrides, assumed):
    model = detector(stem(), image_mean=[mean] * 3, image_std=[mean / 2] * 3)
    (result,) = model([torch.from_numpy(photo.astype(np.float32)).permute(2, 0, 1)])
    source = load_source(model, overrides=overrides)
    assert source.spec.assumed == assumed
    assert_match([through_the_reference(source, photo)], [from_torchvision(result)], pixels=0.05)


def test_statistics_that_fit_no_one_range_need_it_stated():
    model, photo = detector(stem(4), image_mean=[0.5, 0.5, 0.5, 12], image_std=[0.25] * 4), with_channels(PHOTOS[0], 4)
    with pytest.raises(InputError, match=r"fit no one range.*--set pixel_range=1"):
        load_source(model)
    with pytest.raises(InputError, match="Choose from: 1, 255, raw"):
        load_source(model, overrides={"pixel_range": 4096})
    source = load_source(model, overrides={"pixel_range": 1})
    assert_match([through_the_reference(source, photo)], predict(model, [photo]), pixels=0.05)


def test_a_stock_name_keeps_the_range_among_what_it_assumes():
    name, statistics = "torchvision:fasterrcnn_mobilenet_v3_large_320_fpn", {"image_mean": [120], "image_std": [58]}
    spec = load_source(name, overrides=statistics, random_weights=True).spec
    assert (spec.preprocess.pixel_scale, spec.assumed["pixel_range"], spec.assumed["min_size"]) == (1, "255", "320")


def test_a_setting_of_a_step_that_is_switched_off_is_refused():
    model = detector(stem())
    model.transform.normalize = lambda image: image
    with pytest.raises(InputError, match="--set image_mean would do nothing"):
        load_source(model, overrides={"image_mean": [0.5] * 3})

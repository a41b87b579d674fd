from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.detection.transform import GeneralizedRCNNTransform, resize_boxes

from rpnkit.errors import InputError
from rpnkit.runtime import postprocess, preprocess
from rpnkit.runtime.jobs.results import coco_rows
from rpnkit.runtime.preprocessing import resized_size
from rpnkit.spec import ModelSpec
from support.cases import small_spec
from tests.runtime.specs import detector_spec

ROUNDING = 0.001 / 255 / 0.224  # a thousandth of a grey level; other coordinates would cost ten times that on noise


def noise(*size, channels=3):
    return np.random.default_rng(0).integers(0, 256, (*size, channels), np.uint8)


def fourfold(planes):
    """[4 * C, H, W] with the channels last. torch 2.10 and 2.16 resize that at the same coordinates.

    The other kernel of torch 2.16 rounds them twice, which moves a row just below a power of two by its last bit.
    """
    return planes.permute(1, 2, 0).repeat(1, 1, 4).contiguous().permute(2, 0, 1)


def transform_of(recipe):
    fixed_size = recipe.fixed_size and recipe.fixed_size[::-1]
    arguments = recipe.min_size, recipe.max_size, recipe.mean, recipe.std, recipe.size_divisible, fixed_size
    transform = GeneralizedRCNNTransform(*arguments).eval()
    resize = transform.resize
    transform.resize = lambda image, target=None: (resize(fourfold(image))[0][: len(image)], target)
    return transform


@pytest.mark.parametrize("size", [(97, 61), (301, 777), (192, 320), (96, 128), (1, 1), (2, 150), (150, 1)])
@pytest.mark.parametrize("recipe", [{}, {"fixed_size": (50, 70)}, {"size_divisible": 1}])
def test_photos_are_prepared_as_torchvision_prepares_them(size, recipe):
    spec, photo = detector_spec(**recipe), noise(*size)
    expected, _ = transform_of(spec.preprocess)([torch.from_numpy(photo).permute(2, 0, 1) / 255])
    [batch] = preprocess(spec, [photo])
    assert batch.inputs["image_sizes"].tolist() == [list(expected.image_sizes[0])]
    np.testing.assert_allclose(batch.inputs["images"], expected.tensors, rtol=0, atol=ROUNDING)


@pytest.mark.parametrize("size", [(640, 427), (1080, 1920), (97, 61)])
def test_full_size_photos_are_read_at_torchs_own_coordinates_on_any_thread(size):
    spec, photo = detector_spec(min_size=800, max_size=1333), noise(*size)
    expected, _ = transform_of(spec.preprocess)([torch.from_numpy(photo).permute(2, 0, 1) / 255])
    with ThreadPoolExecutor(3) as pool:
        for [batch] in pool.map(lambda _: preprocess(spec, [photo]), range(6)):
            assert abs(batch.inputs["images"] - expected.tensors.numpy()).max() <= ROUNDING


def test_sizes_round_as_in_torchvision():
    recipe = detector_spec(min_size=800, max_size=1333).preprocess
    transform = transform_of(recipe)
    sizes = np.random.default_rng(0).integers(20, 4000, (300, 2)).tolist()
    for size in sizes:
        assert resized_size(recipe, size) == transform.resize(torch.empty(1, *size, device="meta"))[0].shape[1:]
    assert any(max(resized_size(recipe, size)) == 1332 for size in sizes)  # where truncation loses a pixel


@pytest.mark.parametrize(
    ("size", "expected"),
    [((480, 640), (800, 1067)), ((1080, 1920), (750, 1333)), ((640, 427), (1199, 800)), ((500, 500), (800, 800))],
)
def test_sizes_round_as_in_detectron2(size, expected):
    assert resized_size(detector_spec("detectron2", min_size=800, max_size=1333).preprocess, size) == expected


@pytest.mark.parametrize(
    ("size", "mmdetection", "maskrcnn_benchmark"),
    [
        ((480, 640), (800, 1067), (800, 1066)),
        ((1080, 1920), (750, 1333), (750, 1333)),
        ((1000, 300), (1333, 400), (1333, 400)),
        ((100, 600), (222, 1333), (222, 1332)),
        ((500, 1000), (667, 1333), (666, 1332)),  # Python rounds 666.5 to the even side
        ((10, 1000), (13, 1333), (13, 1300)),
        ((20, 1000), (27, 1333), (27, 1350)),
    ],
)
def test_sizes_round_as_in_mmdetection_and_maskrcnn_benchmark(size, mmdetection, maskrcnn_benchmark):
    for dialect, expected in (("mmdetection", mmdetection), ("maskrcnn-benchmark", maskrcnn_benchmark)):
        assert resized_size(detector_spec(dialect, min_size=800, max_size=1333).preprocess, size) == expected


def test_a_canvas_is_coloured_before_normalising_and_boxes_still_scale_by_the_photos_size():
    canvas = {"size": (100, 150), "colour": [114]}
    spec = detector_spec("mmdetection", canvas=canvas, pad_value=7, mean=[100], std=[2], channels=3)
    [batch] = preprocess(spec, [noise(192, 256)])
    expected = np.full((128, 160, 3), 7.0)
    expected[:100, :150] = (114 - 100) / 2
    expected[:96, :128] = (cv2.resize(noise(192, 256), (128, 96)) - 100.0) / 2
    np.testing.assert_array_equal(batch.inputs["images"][0], expected.transpose(2, 0, 1))
    assert batch.inputs["image_sizes"].tolist() == [[100, 150]]
    [found] = postprocess(spec, batch, outputs_with([[1, 2, 140, 4], [5, 5, 5, 9]], 2))
    assert found.boxes.tolist() == [[2, 4, 280, 8], [10, 10, 10, 18]]


def test_a_fixed_padding_puts_every_photo_in_one_batch():
    [batch] = preprocess(detector_spec("detectron2", pad_size=(160, 160)), [noise(48, 64), noise(300, 20)])
    assert batch.inputs["images"].shape == (2, 3, 160, 160) and not batch.inputs["images"][0, :, 96:].any()
    assert batch.inputs["image_sizes"].tolist() == [[96, 128], [160, 11]]


@pytest.mark.parametrize(("dialect", "sides"), [("maskrcnn-benchmark", [11, 21]), ("mmdetection", [10, 20])])
def test_coco_boxes_count_pixels_as_the_framework_does(dialect, sides):
    spec = detector_spec(dialect)
    [found] = postprocess(spec, *preprocess(spec, [noise(96, 128)]), outputs_with([[1, 2, 11, 22]], 1))
    assert coco_rows(spec, found, "1.jpg")[0]["bbox"] == [1, 2, *sides]


def test_detectron2_photos_are_resized_as_bytes_then_normalised_in_bgr_and_padded_with_zeros():
    spec, photo = detector_spec("detectron2"), noise(301, 777)
    [image] = preprocess(spec, [photo])[0].inputs["images"]
    resized = np.asarray(Image.fromarray(photo[..., ::-1]).resize((160, 62), Image.BILINEAR))
    expected = np.zeros((64, 160, 3))
    expected[:62] = (resized - spec.preprocess.mean) / spec.preprocess.std
    np.testing.assert_allclose(image, expected.transpose(2, 0, 1), rtol=0, atol=1e-6)


def test_only_photos_of_one_padded_shape_share_a_batch():
    spec = detector_spec()
    photos = [noise(*size) for size in [(48, 64), (64, 48), (90, 110), (48, 60), (48, 80)]]
    batches = preprocess(spec, photos, batch_size=2)
    assert [batch.positions for batch in batches] == [(0, 2), (3,), (1,), (4,)]
    assert batches[0].photo_sizes == ((48, 64), (90, 110))
    np.testing.assert_array_equal(batches[0].inputs["images"][1:], preprocess(spec, photos[2:3])[0].inputs["images"])


@pytest.mark.parametrize("dialect", ["torchvision", "detectron2"])
def test_a_view_gives_the_same_inputs_as_its_copy(dialect):
    view = noise(120, 300)[::-1, ::2, ::-1]
    first, second = preprocess(detector_spec(dialect), [view, view.copy()])[0].inputs["images"]
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("photos", "message"),
    [
        (noise(8, 8), "Pass a list"),
        ([noise(8, 8).astype(int)], "int64"),
        ([noise(8, 8).transpose(2, 0, 1)], r"\[3, 8, 8\]"),
        ([noise(8, 8), noise(0, 8)], "Photo 1 is 0x8"),
        ([np.broadcast_to(np.uint8(0), (20_000, 20_000, 3))], "150,000,000"),
    ],
)
def test_a_wrong_photo_is_named(photos, message):
    with pytest.raises(InputError, match=message):
        preprocess(detector_spec(), photos)


@pytest.mark.parametrize(("kind", "message"), [("postprocessor", "head outputs"), ("proposer", "preprocess=")])
def test_a_model_that_takes_no_photos_says_why(kind, message):
    with pytest.raises(InputError, match=message):
        preprocess(ModelSpec(kind=kind, proposals=small_spec()), [noise(8, 8)])


def outputs_with(boxes, count):
    rows = len(boxes)
    return {
        "boxes": np.array([boxes], np.float32),
        "scores": np.linspace(1, 0, rows, dtype=np.float32)[None],
        "labels": np.arange(rows, dtype=np.int32)[None],
        "counts": np.array([count], np.int32),
        "masks": np.zeros((1, rows, 28, 28), np.float32),
    }


def test_boxes_return_to_the_photo_bit_for_bit_as_in_torchvision():
    spec, boxes = detector_spec(), np.random.default_rng(0).uniform(0, 60, (50, 4)).astype(np.float32)
    [batch] = preprocess(spec, [noise(301, 777)])
    [found] = postprocess(spec, batch, outputs_with(boxes, 40))
    expected = resize_boxes(torch.from_numpy(boxes[:40]), batch.inputs["image_sizes"][0].tolist(), (301, 777))
    np.testing.assert_array_equal(found.boxes, expected)
    assert (found.photo_size, len(found.box_masks), found.mask_paste) == ((301, 777), 40, "resize")


def test_detectron2_clips_boxes_and_drops_the_empty_ones():
    spec = detector_spec("detectron2")
    [batch] = preprocess(spec, [noise(192, 256)])
    [found] = postprocess(spec, batch, outputs_with([[1, 2, 130, 4], [5, 5, 5, 9], [2, 2, 3, 3]], 3))
    assert found.boxes.tolist() == [[2, 4, 256, 8], [4, 4, 6, 6]]
    assert (found.labels.tolist(), len(found.box_masks), found.mask_paste) == ([0, 2], 2, "sample")

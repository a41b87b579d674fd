import numpy as np
import pytest

from rpnkit import runtime
from rpnkit.errors import InputError
from rpnkit.runtime.masks.decoder import PastedMasks
from tests.runtime.specs import detector_spec, end_to_end_toy, toy_detector

NAMES = ["cat", "dog", "bird"]
PHOTO = np.full((96, 128, 3), 200, np.uint8)


def found_with(spec, labels, scores=(0.9, 0.5, 0.4), **options):
    outputs = {
        "boxes": np.float32([[[0, 0, 10, 10], [20, 20, 40, 40], [50, 50, 90, 90]]]),
        "scores": np.float32([scores]),
        "labels": np.int32([labels]),
        "counts": np.int32([3]),
        "masks": np.ones((1, 3, 4, 4), np.float32),
    }
    return runtime.postprocess(spec, *runtime.preprocess(spec, [PHOTO]), outputs, **options)[0]


@pytest.mark.parametrize(("dialect", "labels"), [("torchvision", [3, 1, 2]), ("detectron2", [2, 0, 1])])
def test_each_detection_has_its_class_name_wherever_the_labels_start(dialect, labels):
    assert found_with(detector_spec(dialect).replace(class_names=NAMES), labels).names == ["bird", "cat", "dog"]
    assert found_with(detector_spec(dialect), labels).names is None


def test_a_label_with_no_name_is_an_error_and_not_the_last_class():
    with pytest.raises(InputError, match="label 0"):
        found_with(detector_spec().replace(class_names=NAMES), [1, 0, 2])


def test_min_score_keeps_that_score_and_above_in_every_part():
    spec = detector_spec().replace(class_names=NAMES)
    everything, found = found_with(spec, [3, 1, 2]), found_with(spec, [3, 1, 2], min_score=0.5)
    assert (found.scores.tolist(), found.names) == (everything.scores[:2].tolist(), ["bird", "cat"])
    assert found.rles() == everything.rles()[:2] and found.coco_fields(1) == {"segmentation": everything.rle(1)}
    assert found_with(spec, [3, 1, 2], min_score=1).names == []
    assert len(found_with(spec, [3, 1, 2], scores=(0.9, np.nan, 0.1), min_score=0.5)) == 2


@pytest.mark.parametrize("min_score", [50, -0.1, float("nan"), "0.5"])
def test_a_min_score_that_is_no_probability_is_refused(tmp_path, min_score):
    with runtime.load(toy_detector(tmp_path / "toy.onnx")) as model, pytest.raises(InputError, match="from 0 to 1"):
        model.detect([], min_score=min_score)


def test_detect_takes_a_min_score(tmp_path):
    with runtime.load(toy_detector(tmp_path / "toy.onnx")) as model:
        assert [len(model.detect([PHOTO], min_score=score)[0]) for score in (0.5, 0.99)] == [1, 0]


def test_masks_that_were_pasted_elsewhere_survive_a_selection():
    pasted = PastedMasks([np.int64([0, count]) for count in (1, 2, 3)], (96, 128))
    found = found_with(detector_spec(), [1, 2, 3]).with_decoded("masks", pasted)
    assert found.select(np.array([2, 0])).full_masks().sum(axis=(1, 2)).tolist() == [3, 1]


def test_a_size_that_the_network_is_wrong_for_is_refused(tmp_path):
    spec = detector_spec().replace(valid_sizes={"smallest": [64, 64]})
    with runtime.load(toy_detector(tmp_path / "toy.onnx", spec)) as model:
        assert len(model.detect([PHOTO])[0]) == 1
        with pytest.raises(InputError, match=r"photo of 10x128 .* 32x160"):
            model.detect([PHOTO, PHOTO[:10]])
        with pytest.raises(InputError, match="32x160"):
            model.infer({"images": np.zeros((1, 3, 32, 160)), "image_sizes": [[12, 160]]})


@pytest.mark.parametrize(
    ("photos", "message"),
    [
        (PHOTO[None] / 255, "must be uint8"),
        (PHOTO.transpose(2, 0, 1)[None], "channels-first"),
        (PHOTO, r"must be \[N, H, W, 3\]"),
        (PHOTO[None, :0], "0x128"),
    ],
)
def test_wrong_photos_for_an_end_to_end_model_are_named(tmp_path, photos, message):
    with runtime.load(end_to_end_toy(tmp_path / "toy.onnx")) as model, pytest.raises(InputError, match=message):
        model.infer({"photos": photos})

"""The two figures of docs/parity.md: no planted fault passes, and every right model does."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.detection import maskrcnn_resnet50_fpn

from support import seeded
from support.cases import shared, small_detector
from support.models import exported_detector, exported_seeded
from tests.cli.running import rpnkit, rpnkit_process
from tests.evaluate.parity.faults import FAULTS
from tests.evaluate.parity.stored import Stored, judged, planted_faults

PRECISIONS = ["fp32", "fp16", "tf32"]


def flat_images():
    letterboxed = Image.new("RGB", (640, 640))
    letterboxed.paste(Image.open(shared("coco/images/000000397133.jpg")).resize((400, 267)), (120, 180))
    blanks = [np.full((*size, 3), level, np.uint8) for level, size in ((0, (777, 301)), (128, (480, 640)))]
    return [*blanks, np.array(letterboxed), np.full((500, 500, 3), 255, np.uint8)]


def passing(reference, arithmetic, found):
    """The planted faults that pass, once it is seen that every kind was planted."""
    passes = planted_faults(reference, arithmetic, found)
    assert {name.partition(":")[0] for name in passes if name.endswith("three")} == set(FAULTS)
    print(f"{len(passes)} faults planted at {arithmetic}")
    return [name for name, passed in passes.items() if passed]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return Stored.of(seeded.mask_rcnn(), seeded.photos(4), tmp_path_factory.mktemp("narrow") / "reference.npz")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The trained detector's references, the saved one's path, and its rows at each precision."""
    path = tmp_path_factory.mktemp("small") / "reference.npz"
    stored = Stored.of(small_detector().mask_rcnn(), [shared("coco/images"), *flat_images()], path)
    files = {"fp32": exported_detector(), "fp16": exported_detector(precision="fp16")}
    return stored, path, {name: stored.run_file(file) for name, file in files.items()} | {"tf32": stored.run_as_tf32()}


@pytest.mark.parametrize(("arithmetic", "kind"), [("fp32", "saved"), ("tf32", "live")])
def test_a_seeded_detector_passes_and_no_fault_in_it_does(narrow, arithmetic, kind):
    reference = getattr(narrow, kind)
    found = narrow.run_file(exported_seeded()) if arithmetic == "fp32" else narrow.run_as_tf32()
    assert not judged(reference, arithmetic, found).failures
    assert passing(reference, arithmetic, found) == []


def test_a_saved_reference_holds_all_that_the_live_one_does(narrow):
    for live, saved in zip(narrow.live.cases, narrow.saved.cases, strict=True):
        (wanted,), (given,) = live.answers, saved.answers
        np.testing.assert_equal(given.rows.arrays(), wanted.rows.arrays())
        np.testing.assert_equal(given.near_misses().arrays(), wanted.near_misses().arrays())
        np.testing.assert_equal((given.decoded, saved.sample.photo), (wanted.decoded, live.sample.photo))
        assert saved.rounding == live.rounding


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", PRECISIONS)
def test_no_fault_in_the_trained_detector_passes(small, arithmetic):
    stored, _, found = small
    assert passing(stored.saved, arithmetic, found[arithmetic]) == []


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", PRECISIONS)
def test_the_trained_detector_passes_on_all_photos_and_on_any_four(small, arithmetic):
    stored, _, found = small
    count, random = len(stored.photos), np.random.default_rng(0)
    for chosen in (range(count), range(23), *(random.choice(count, 4, replace=False) for _ in range(200))):
        assert not judged(stored.saved, arithmetic, found[arithmetic], chosen).failures, chosen


@pytest.mark.slow
def test_the_trained_detector_passes_in_fp16_with_no_pytorch(small, tmp_path):
    photos = sorted(shared("coco/images").iterdir())[:3]
    arguments = ("--reference", small[1], "--data", *photos, "--threads", 1, "--json", tmp_path / "report.json")
    result = rpnkit_process("verify", exported_detector(precision="fp16"), *arguments, without=["torch", "torchvision"])
    parity = json.loads((tmp_path / "report.json").read_text())["models"][0]["parity"]
    assert result.status == 0 and "not diagnosed" in result.out and parity["tolerance"]["name"] == "fp16"


@pytest.mark.slow
def test_in_fp16_every_stage_of_the_trained_detector_agrees():
    plain_wall, source = shared("coco/images/000000006818.jpg"), f"{small_detector().__file__}:mask_rcnn"
    result = rpnkit("verify", exported_detector(precision="fp16"), "--data", plain_wall, "--reference", source)
    assert result.status == 0 and result.out.count(" agrees ") == 10


@pytest.mark.slow
def test_a_seeded_resnet_50_passes_at_tf32(tmp_path):
    stored = Stored.of(seeded_resnet_50(), seeded.photos(2), tmp_path / "reference.npz")
    tally = judged(stored.saved, "tf32", stored.run_as_tf32())
    assert not tally.failures and tally.matched > 30


def seeded_resnet_50():
    torch.manual_seed(0)
    few = {"min_size": 240, "max_size": 320, "rpn_post_nms_top_n_test": 200, "box_detections_per_img": 25}
    return seeded.spread(maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=5, **few))

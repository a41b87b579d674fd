"""`verify` on models that take images."""

import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from rpnkit.evaluate.parity.references import open_reference, save_reference
from rpnkit.evaluate.parity.verification import verify
from rpnkit.export import to_onnx
from rpnkit.frameworks import load_source
from rpnkit.runtime import load
from support.cases import shared, small_detector
from support.models import exported_detector
from tests.cli.running import rpnkit, rpnkit_process
from tests.evaluate.parity import own_network
from tests.evaluate.parity.tampering import relabelled, scaled, with_outputs_changed

STAGES = ["resize", "backbone", "RPN head", "proposals", "RoIAlign", "box head", "detections", "mask RoIAlign", "masks"]
DRIFTS = "coco/images/000000006818.jpg"  # a plain wall, on which rounding easily flips a proposal


def source(function="mask_rcnn"):
    return f"{small_detector().__file__}:{function}"


def photo():
    return shared("coco/images/000000297343.jpg")


def run(model, tmp_path, *arguments):
    """The `parity` of the JSON report, once it is seen to agree with the exit status."""
    result = rpnkit("verify", model, *arguments, "--threads", 1, "--json", tmp_path / "report.json")
    assert result.status in (0, 1), result.err
    parity = json.loads((tmp_path / "report.json").read_text())["models"][0]["parity"]
    assert parity["passed"] == (result.status == 0) == (parity["failures"] == 0)
    return parity


def statuses(parity):
    return {stage["name"]: stage["status"] for stage in parity["stages"]}


@pytest.fixture(scope="module")
def odd_photos(tmp_path_factory):
    folder, picture = tmp_path_factory.mktemp("odd"), Image.open(shared("coco/images/000000397133.jpg"))
    for size in ((97, 61), (301, 777), (1920, 1080)):
        picture.resize(size).save(folder / f"{size[0]}.png")
    Image.new("RGB", (301, 777)).save(folder / "blank.png")
    return folder


@pytest.fixture(scope="module")
def saved(odd_photos, tmp_path_factory):
    """Mask R-CNN's reference on every photo."""
    with load(exported_detector()) as model:
        data = [shared("coco/images"), odd_photos]
        reference = open_reference(model.spec, data, source(), lambda: load_source(source()))
    save_reference(reference, path := tmp_path_factory.mktemp("saved") / "reference.npz")
    return path


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    to_onnx(own_network.right(), path := tmp_path_factory.mktemp("own") / "own.onnx")
    return path


def noise(folder, count, size=(90, 120)):
    folder.mkdir()
    for seed in range(count):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).save(folder / f"{seed}.bmp")
    return folder


def test_a_right_detector_passes_and_every_stage_agrees(tmp_path):
    parity = run(exported_detector(), tmp_path, "--data", photo(), "--reference", source(), "--dump", tmp_path / "dump")
    assert parity["passed"] and parity["matched"] == parity["expected"] > 5
    assert list(statuses(parity).items()) == [(name, "agrees") for name in STAGES]
    (tensors,) = map(load_file, (tmp_path / "dump").iterdir())
    for name in ("images", "features_0", "box_pooled", "masks"):
        np.testing.assert_allclose(tensors[f"model.{name}"], tensors[f"reference.{name}"], atol=1e-3)


def test_a_detector_is_never_verified_against_what_its_metadata_names():
    result = rpnkit("verify", exported_detector(), "--data", photo())
    assert result.status == 2 and "--reference SOURCE" in result.err


@pytest.mark.parametrize(
    ("tensor", "factor", "stage"),
    [
        ("features_1", 1.05, "backbone"),
        pytest.param("deltas_2", 1.5, "RPN head", marks=pytest.mark.slow),
        ("candidate_boxes", 1.02, "proposals"),
        ("box_pooled", 1.05, "RoIAlign"),
        pytest.param("class_logits", 1.05, "box head", marks=pytest.mark.slow),
        ("scores", 1.05, "detections"),
        pytest.param("mask_pooled", 1.1, "mask RoIAlign", marks=pytest.mark.slow),
        ("masks", 0.95, "masks"),
        pytest.param("masks", np.nan, "masks", marks=pytest.mark.slow),
        pytest.param("features_0", np.inf, "backbone", marks=pytest.mark.slow),
    ],
)
def test_a_fault_planted_in_a_stage_fails_and_that_stage_is_named(tmp_path, tensor, factor, stage):
    wrong = scaled(exported_detector(), tensor, factor, tmp_path / "wrong.onnx")
    parity = run(wrong, tmp_path, "--data", photo(), "--reference", source(), "--html", tmp_path / "report.html")
    assert not parity["passed"] and parity["first_divergence"] == stage
    if np.isfinite(factor):  # the later stages are fed the model's own tensors, so the fault does not spread
        assert list(statuses(parity).values()).count("diverges") == 1


@pytest.mark.parametrize(
    "changes", [{"mean": [0.5, 0.5, 0.5]}, pytest.param({"min_size": 470}, marks=pytest.mark.slow)], ids=str
)
def test_a_wrong_recipe_is_a_fault_of_the_resize(tmp_path, changes):
    wrong = relabelled(exported_detector(), "preprocess", changes, tmp_path / "wrong.onnx")
    parity = run(wrong, tmp_path, "--data", photo(), "--reference", source())
    assert not parity["passed"] and parity["first_divergence"] == "resize"
    assert parity["spec_differences"][0].startswith(f"preprocess.{next(iter(changes))} is")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ("model.rpn.nms_thresh = 0.6", "proposals"),
        ("model.roi_heads.box_roi_pool.sampling_ratio = 1", "RoIAlign"),
        ("model.roi_heads.score_thresh = 0.04", "detections"),
        ("model.roi_heads.mask_predictor.mask_fcn_logits.bias.data += 0.3", "masks"),
    ],
)
def test_a_reference_that_differs_is_compared_and_not_refused(tmp_path, change, stage):
    lines = ["from support.cases import small_detector", "def build():", "model = small_detector().mask_rcnn()"]
    (tmp_path / f"{stage}.py").write_text("\n".join(lines[:2]) + f"\n  {lines[2]}\n  {change}\n  return model\n")
    parity = run(exported_detector(), tmp_path, "--data", photo(), "--reference", f"{tmp_path / stage}.py:build")
    assert not parity["passed"] and parity["first_divergence"] == stage


def test_agreeing_stages_are_no_excuse_for_what_the_file_itself_returns():
    def lose_the_best(outputs):
        for name in ("boxes", "scores", "labels", "masks"):
            outputs[name][0] = np.concatenate([outputs[name][0, 1:], 0 * outputs[name][0, :1]])
        outputs["counts"] -= 1

    with load(exported_detector(), threads=1) as model:
        data = [shared("coco/images/000000252219.jpg")]
        reference = open_reference(model.spec, data, source(), lambda: load_source(source()))
        parity = verify(exported_detector(), with_outputs_changed(model, lose_the_best), reference, threads=1)
    assert not parity.passed and parity.first_divergence is None and "instrumented copy" in parity.notes[0]
    assert parity.images[0].failures[0].row == 0


def test_agreeing_stages_are_no_excuse_where_the_sources_own_code_does_more():
    loaded = load_source(source())
    detect = loaded.original.detect

    def detect_and_move(pixels):
        found = detect(pixels)
        found.boxes[:3] += 2
        return found

    loaded.original.detect = detect_and_move
    with load(exported_detector(), threads=1) as model:
        reference = open_reference(model.spec, [photo()], source(), lambda: loaded)
        parity = verify(exported_detector(), model, reference, threads=1)
    assert not parity.passed and "Is it customised?" in parity.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}], ids=str)
def test_a_right_detector_passes_on_every_photo_with_no_pytorch(saved, tmp_path, options):
    arguments = ("--reference", saved, "--batch-size", 3, "--threads", 1, "--json", tmp_path / "report.json")
    result = rpnkit_process("verify", exported_detector(**options), *arguments, without=["torch", "torchvision"])
    parity = json.loads((tmp_path / "report.json").read_text())["models"][0]["parity"]
    assert result.status == 0 and "not diagnosed" in result.out and len(parity["images"]) == 27
    assert parity["matched"] >= (0.95 if options else 0.99) * parity["expected"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}], ids=str)
def test_with_a_saved_reference_one_drifting_photo_passes_and_a_wrong_detector_fails(saved, tmp_path, options):
    model, arguments = exported_detector(**options), ("--reference", saved, "--data", shared(DRIFTS))
    assert run(model, tmp_path, *arguments)["passed"]
    assert not run(scaled(model, "box_pooled", 1.2, tmp_path / "wrong.onnx"), tmp_path, *arguments)["passed"]


@pytest.mark.slow
def test_at_fp16_the_stages_account_for_each_difference(odd_photos, tmp_path):
    parity = run(exported_detector(precision="fp16"), tmp_path, "--data", odd_photos, "--reference", source())
    assert parity["passed"] and parity["tolerance"]["name"] == "fp16" and set(statuses(parity).values()) == {"agrees"}
    assert parity["excused"]["drift"] and "allowance" not in parity["excused"]


@pytest.mark.slow
def test_an_inlined_file_is_diagnosed_like_any_other(tmp_path):
    wrong = scaled(exported_detector(inline=True), "box_pooled", 1.05, tmp_path / "wrong.onnx")
    parity = run(wrong, tmp_path, "--data", photo(), "--reference", source())
    assert statuses(parity) == dict.fromkeys(STAGES, "agrees") | {"RoIAlign": "diverges"}


@pytest.mark.slow
def test_a_proposals_only_model_passes_with_a_blank_frames_ties_excused(odd_photos, tmp_path):
    model = exported_detector(False, proposals_only=True)
    parity = run(model, tmp_path, "--data", odd_photos, "--reference", source())
    assert parity["passed"] and list(statuses(parity)) == STAGES[:4] and "allowance" not in parity["excused"]
    assert [image["name"] for image in parity["images"] if image["matched"] < 990] in ([], ["blank.png"])
    wrong = scaled(model, "boxes", 1.01, tmp_path / "wrong.onnx")
    assert not run(wrong, tmp_path, "--data", odd_photos / "blank.png", "--reference", source())["passed"]


@pytest.mark.parametrize(
    ("function", "stage"), [("right", None), ("other_weights", "network"), ("other_threshold", "proposals")]
)
def test_your_own_network_is_verified_on_photos_and_on_tensors(own, tmp_path, function, stage):
    images = np.random.default_rng(0).normal(size=(2, 3, 64, 96))
    np.savez(tmp_path / "a.npz", images=images, image_sizes=[[64, 96], [50, 70]])
    for data in (noise(tmp_path / "photos", 2), tmp_path / "a.npz"):
        parity = run(own, tmp_path, "--data", data, "--reference", f"{own_network.__name__}:{function}")
        assert (parity["passed"], parity["first_divergence"], len(parity["images"])) == (stage is None, stage, 2)


def test_memory_does_not_grow_with_the_photos(own, tmp_path):
    def peak(count):
        data = ("--data", noise(tmp_path / str(count), count, (300, 400)), "--save-reference", tmp_path / "saved")
        tracemalloc.start()
        assert rpnkit("verify", own, *data, "--reference", f"{own_network.__name__}:right").status == 0
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)  # imports
    assert peak(60) - peak(10) < 5 * 300 * 400 * 3  # fifty more photos cost less than holding five

"""`verify` on models that take images."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from rpnkit.evaluate.parity.references import open_reference
from rpnkit.evaluate.parity.verification import verify
from rpnkit.export import to_onnx
from rpnkit.frameworks import load_source
from rpnkit.reference import Detector
from rpnkit.runtime import load
from rpnkit.workflows import verify as workflow
from support import seeded
from support.cases import ROOT
from support.models import exported_seeded
from tests.cli.running import rpnkit
from tests.evaluate.parity import own_network
from tests.evaluate.parity.tampering import relabelled, scaled, with_outputs_changed

STAGES = ["resize", "backbone", "RPN head", "proposals", "RoIAlign", "box head", "detections", "mask RoIAlign", "masks"]
SOURCE = "support.seeded:mask_rcnn"
FORMAT_1 = ROOT / "tests/data/format_1"
LIVE = ("--data", FORMAT_1 / "photos/1.png", "--reference", SOURCE)


def run(model, tmp_path, *arguments):
    """The `parity` of the JSON report, once it is seen to agree with the exit status."""
    result = rpnkit("verify", model, *arguments, "--threads", 1, "--json", tmp_path / "report.json")
    assert result.status in (0, 1), result.err
    parity = json.loads((tmp_path / "report.json").read_text())["models"][0]["parity"]
    assert parity["passed"] == (result.status == 0) == (parity["failures"] == 0)
    return parity


def statuses(parity):
    return {stage["name"]: stage["status"] for stage in parity["stages"]}


def verified(source=None, change=lambda outputs: None, batch_sizes=(), photos=2, path=None):
    """The seeded detector's file against `source`, with `change` to each call's outputs."""
    path = path or exported_seeded()
    with load(path, threads=1) as model:
        reference = open_reference(model.spec, seeded.photos(photos), "it", lambda: source or load_source(SOURCE))
        return verify(path, with_outputs_changed(model, change), reference, batch_sizes, threads=1)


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
    parity = run(exported_seeded(), tmp_path, *LIVE, "--dump", tmp_path / "dump")
    assert parity["passed"] and parity["matched"] == parity["expected"] > 5 and parity["batch_sizes"] == [1, 2]
    assert list(statuses(parity).items()) == [(name, "agrees") for name in [*STAGES, "pasting"]]
    (tensors,) = map(load_file, (tmp_path / "dump").iterdir())
    for name in ("images", "features_0", "box_pooled", "masks"):
        np.testing.assert_allclose(tensors[f"model.{name}"], tensors[f"reference.{name}"], atol=1e-3)


def test_the_call_takes_a_live_model_and_arrays_and_its_page_names_the_classes(tmp_path):
    named = relabelled(exported_seeded(), None, {"class_names": ["<b>", "b", "c", "d"]}, tmp_path / "named.onnx")
    report = workflow.verify(named, data=seeded.photos(1), reference=seeded.mask_rcnn(), html=tmp_path / "a.html")
    (picture,) = report.models[0].parity.pictures
    best, page = picture.expected[0], (tmp_path / "a.html").read_text()
    assert report.passed and f">{['&lt;b&gt;', 'b', 'c', 'd'][best.label - 1]} {best.score:.2f}</text>" in page


def test_a_detector_is_never_verified_against_what_its_metadata_names():
    result = rpnkit("verify", exported_seeded(), *LIVE[:2])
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
    wrong = scaled(exported_seeded(), tensor, factor, tmp_path / "wrong.onnx")
    parity = run(wrong, tmp_path, *LIVE, "--html", tmp_path / "report.html")
    assert not parity["passed"] and parity["first_divergence"] == stage
    if np.isfinite(factor):  # the later stages are fed the model's own tensors, so the fault does not spread
        assert list(statuses(parity).values()).count("diverges") == 1


def test_a_stage_that_diverges_fails_though_every_box_matches(tmp_path):
    parity = verified(path=scaled(exported_seeded(), "deltas_4", 1.001, tmp_path / "wrong.onnx"))
    assert not parity.passed and parity.matched == parity.expected and parity.first_divergence == "RPN head"


def test_a_stage_that_the_reference_cannot_run_does_not_diverge(monkeypatch):
    def run_step(detector, step, *tensors):
        if step.name == "mask_head":
            raise RuntimeError("out of memory")
        return original(detector, step, *tensors)

    source, original = load_source(SOURCE), Detector.run_step
    monkeypatch.setattr(Detector, "run_step", run_step)
    parity = verified(source)
    assert parity.passed and {stage.name: stage.status for stage in parity.stages}["masks"] == "not run"


@pytest.mark.parametrize(
    "changes", [{"mean": [0.5, 0.5, 0.5]}, pytest.param({"min_size": 190}, marks=pytest.mark.slow)], ids=str
)
def test_a_wrong_recipe_is_a_fault_of_the_resize(tmp_path, changes):
    parity = run(relabelled(exported_seeded(), "preprocess", changes, tmp_path / "wrong.onnx"), tmp_path, *LIVE)
    assert not parity["passed"] and parity["first_divergence"] == "resize"
    assert parity["spec_differences"][0].startswith(f"preprocess.{next(iter(changes))} is")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "stage"),
    [
        (lambda model: setattr(model.rpn, "nms_thresh", 0.6), "proposals"),
        (lambda model: setattr(model.roi_heads.box_roi_pool, "sampling_ratio", 1), "RoIAlign"),
        (lambda model: setattr(model.roi_heads, "nms_thresh", 0.3), "detections"),
        (lambda model: model.roi_heads.mask_predictor.mask_fcn_logits.bias.data.add_(0.3), "masks"),
    ],
)
def test_a_reference_that_differs_is_compared_and_not_refused(change, stage):
    change(model := seeded.mask_rcnn())
    parity = verified(load_source(model))
    assert not parity.passed and parity.first_divergence == stage


def test_agreeing_stages_are_no_excuse_for_what_the_file_itself_returns():
    def shift(outputs):
        outputs["boxes"][outputs["scores"] > 0] += 0.3

    parity = verified(change=shift)
    assert not parity.passed and parity.first_divergence is None and parity.matched == 0
    assert parity.kinds["changed"] + parity.kinds.get("missing", 0) == parity.expected


def with_detections_changed(change):
    source = load_source(SOURCE)
    detect = source.original.detect
    source.original.detect = lambda photo: change(detect(photo))
    return source


def test_agreeing_stages_are_no_excuse_where_the_sources_own_code_does_more():
    def move_the_best(found):
        return replace(found, boxes=found.boxes + np.float32(np.arange(len(found)) == 0)[:, None])

    parity = verified(with_detections_changed(move_the_best))
    assert not parity.passed and parity.first_divergence is None


def test_masks_that_the_framework_pastes_otherwise_fail():
    def paste_otherwise(found):
        return found.with_decoded("masks", replace(found, mask_paste="sample").decoded("masks"))

    parity = verified(with_detections_changed(paste_otherwise))
    assert not parity.passed and parity.matched == parity.expected and parity.first_divergence == "pasting"


@pytest.mark.parametrize(("wrong_from", "asked", "passed"), [(2, (), False), (4, (), True), (4, [4], False)])
def test_a_fault_at_one_batch_size_fails_though_no_two_photos_have_one_shape(wrong_from, asked, passed):
    def shift_the_last_images_best(outputs):
        outputs["boxes"][-1, 0] += 40 * (len(outputs["counts"]) >= wrong_from)

    parity = verified(change=shift_the_last_images_best, batch_sizes=asked)
    assert parity.passed == passed and (f"At batch {wrong_from}: " in parity.verdict) != passed


def test_a_batch_that_repeats_its_first_image_fails_on_a_single_photo():
    def repeat_the_first(outputs):
        for array in outputs.values():
            array[1:] = array[0]

    assert not verified(change=repeat_the_first, photos=1).passed


@pytest.mark.parametrize(
    ("changes", "words"),
    [({}, "PASS"), ({"class_names": list("bacd")}, "has the name 'b'"), ({"category_ids": [1, 2, 9, 7]}, "id 9")],
)
def test_class_names_and_ids_are_compared_with_a_saved_reference_too(tmp_path, changes, words):
    classes = {"class_names": list("abcd"), "category_ids": [1, 2, 7, 9]}
    model = relabelled(exported_seeded(), None, classes | changes, tmp_path / "model.onnx")
    source = load_source(SOURCE).describe(**classes)
    live = workflow.verify(model, data=seeded.photo(), reference=source, save_reference=tmp_path / "saved")
    result = rpnkit("verify", model, "--reference", tmp_path / "saved")
    assert live.passed == (not changes) == (result.status == 0) and words in result.out


def test_a_model_that_reads_a_turned_photo_otherwise_fails(tmp_path):
    parity = verified(path=relabelled(exported_seeded(), "preprocess", {"upright": False}, tmp_path / "model.onnx"))
    assert not parity.passed and "The reference turns a photo as its EXIF tag says" in parity.verdict


def test_a_pass_says_which_assumed_settings_it_hangs_on(tmp_path):
    source, clause = load_source(SOURCE).describe(assumed={"min_size": "192"}), "assumed settings: min_size=192."
    report = workflow.verify(exported_seeded(), data=seeded.photo(), reference=source, save_reference=tmp_path / "a")
    result = rpnkit("verify", exported_seeded(), "--reference", tmp_path / "a")
    assert report.passed and report.verdict.count(clause) == 1 and result.out.strip().endswith(clause)


def test_a_saved_reference_of_format_1_still_verifies_and_says_so(tmp_path):
    model, saved = FORMAT_1 / "detector.onnx", ("--reference", FORMAT_1 / "detector_reference.npz")
    parity = run(model, tmp_path, *saved)
    assert parity["passed"] and parity["matched"] == 80 and "format 1" in parity["verdict"]
    assert not run(scaled(model, "masks", 0.99, tmp_path / "wrong.onnx"), tmp_path, *saved)["passed"]
    assert run(model, tmp_path, *LIVE)["passed"]


def test_a_deep_photo_is_read_with_its_bit_depth_and_saved_whole(tmp_path):
    Image.fromarray(seeded.photo()[..., 0].astype(np.uint16) * 16 + 7).save(tmp_path / "deep.png")
    arguments = ("--data", tmp_path / "deep.png", "--reference", SOURCE, "--save-reference", tmp_path / "saved")
    assert "--bit-depth" in rpnkit("verify", exported_seeded(), *arguments).err
    assert run(exported_seeded(), tmp_path, *arguments, "--bit-depth", 12, "--html", tmp_path / "a.html")["passed"]
    assert run(exported_seeded(), tmp_path, "--reference", tmp_path / "saved")["passed"]


@pytest.mark.slow
def test_an_inlined_file_is_diagnosed_like_any_other(tmp_path):
    parity = run(scaled(exported_seeded(inline=True), "box_pooled", 1.05, tmp_path / "wrong.onnx"), tmp_path, *LIVE)
    assert statuses(parity) == dict.fromkeys([*STAGES, "pasting"], "agrees") | {"RoIAlign": "diverges"}


@pytest.mark.slow
def test_an_end_to_end_file_is_verified_and_diagnosed(tmp_path):
    model = exported_seeded(end_to_end=True)
    assert statuses(run(model, tmp_path, *LIVE)) == dict.fromkeys([*STAGES, "pasting"], "agrees")
    assert not run(scaled(model, "boxes", 1.001, tmp_path / "wrong.onnx"), tmp_path, *LIVE)["passed"]


@pytest.mark.slow
def test_a_proposer_passes_on_a_blank_frame_and_random_last_rows_fail(tmp_path):
    def invent_the_last_rows(outputs):
        corners = np.random.default_rng(0).uniform(0, 150, (90, 2))
        outputs["boxes"][:, 210:] = np.hstack([corners, corners + 5])

    with load(path := exported_seeded(False, proposals_only=True), threads=1) as model:
        source = load_source(seeded.faster_rcnn(), proposals_only=True)
        for photo in (np.zeros((240, 320, 3), np.uint8), seeded.photo()):
            reference = open_reference(model.spec, photo, "it", lambda: source)
            parity = verify(path, model, reference)
            assert parity.passed and [stage.name for stage in parity.stages] == STAGES[:4], parity.summary()
        model.traits = replace(model.traits, arithmetic="tf32", keeps_tie_order=False)
        assert not verify(path, with_outputs_changed(model, invent_the_last_rows), reference).passed


@pytest.mark.parametrize(
    ("function", "stage"), [("right", None), ("other_weights", "network"), ("other_threshold", "proposals")]
)
def test_your_own_network_is_verified_on_photos_and_on_tensors(own, tmp_path, function, stage):
    images = np.random.default_rng(0).normal(size=(2, 3, 64, 96))
    np.savez(tmp_path / "a.npz", images=images, image_sizes=[[64, 96], [50, 70]])
    for data in (noise(tmp_path / "photos", 2), tmp_path / "a.npz"):
        parity = run(own, tmp_path, "--data", data, "--reference", f"{own_network.__name__}:{function}")
        assert (parity["passed"], parity["first_divergence"], len(parity["images"])) == (stage is None, stage, 2)


def test_memory_does_not_grow_with_the_photos(own, tmp_path, monkeypatch):
    monkeypatch.setattr("rpnkit.evaluate.parity.verification.RERUN_IMAGES", 4)  # so that both runs hold as many

    def peak(count):
        data = ("--data", noise(tmp_path / str(count), count, (300, 400)), "--save-reference", tmp_path / "saved")
        tracemalloc.start()
        assert rpnkit("verify", own, *data, "--reference", f"{own_network.__name__}:right").status == 0
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)  # imports
    # Growth with the photos shows in every run. A one-off allocation of the interpreter's, such as a larger table of
    # interned strings, shows in one.
    assert min(peak(60), peak(61)) - peak(10) < 5 * 300 * 400 * 3  # fifty more photos cost less than holding five

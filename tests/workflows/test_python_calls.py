"""`rpnkit.deploy`, `bench` and `eval` on a live detector, and the options that only a detector has."""

import inspect
import json
import shutil
from pathlib import Path

import onnx
import pytest
import torch
import typer
from onnx import helper, numpy_helper

import rpnkit
from rpnkit.cli.app import app
from rpnkit.errors import InputError
from rpnkit.evaluate.progress import Silent
from rpnkit.runtime import read_spec
from rpnkit.workflows.sources import SourceOptions
from support import seeded
from support.cases import small_spec
from support.models import exported_seeded
from tests.cli.running import rpnkit as command
from tests.cli.small import QUICK, read_json

BRIEF = {"seconds": 0.01, "threads": 1, "batch_size": 1}
ANNOTATED = {"images": "photos", "annotations": "instances.json"}


@pytest.fixture(scope="module")
def model():
    return seeded.mask_rcnn()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, model):
    """Photos, annotated with the model's own best boxes. No engine is built."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rpnkit.plugins.toolkit.find_spec", lambda name: None)
    images, objects = [], []
    for key, (path, photo) in enumerate(zip(seeded.write_photos("photos"), seeded.photos(), strict=True)):
        with torch.no_grad():
            (found,) = model([torch.from_numpy(photo).permute(2, 0, 1) / 255])
        images.append({"id": key, "file_name": path.name})
        for (x1, y1, x2, y2), label in zip(found["boxes"][:8].tolist(), found["labels"].tolist(), strict=False):
            outline = [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]
            box = [x1, y1, x2 - x1, y2 - y1]
            objects.append({"image_id": key, "category_id": label, "bbox": box, "segmentation": outline})
    categories = [{"id": label, "name": name} for label, name in enumerate(seeded.CLASSES, 1)]
    Path("instances.json").write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))


def shifted(path, from_batch=1):
    """A copy of the seeded model whose boxes are 9 pixels off, in batches of `from_batch` or more."""
    proto = onnx.load(exported_seeded())
    for node in proto.graph.node:
        for names in (node.input, node.output):
            names[:] = ["right" if name == "boxes" else name for name in names]
    proto.graph.initializer.append(numpy_helper.from_array((9.0 * (torch.arange(99) >= from_batch)).numpy(), "errors"))
    proto.graph.node.extend(
        [
            helper.make_node("Shape", ["right"], ["batch_size"], end=1),
            helper.make_node("Gather", ["errors", "batch_size"], ["error"]),
            helper.make_node("Add", ["right", "error"], ["boxes"]),
        ]
    )
    onnx.save(proto, path)
    return path


@pytest.mark.parametrize("name", ["deploy", "verify", "bench", "eval"])
def test_each_option_of_a_command_is_a_keyword_of_its_call(name):
    parameters = inspect.signature(getattr(rpnkit, name)).parameters.values()
    keywords = {one.name for one in parameters if one.kind is one.KEYWORD_ONLY} - {"progress", "command"}
    options = [one.opts[0] for one in typer.main.get_command(app).commands[name].params]
    assert keywords == {option[2:].replace("-", "_") for option in options if option.startswith("--")}


def test_a_live_model_is_a_reference_and_nothing_is_printed(model, capsys):
    timed = rpnkit.bench(exported_seeded(), data=seeded.photo(), reference=model, **BRIEF)
    assert timed.passed and timed.models[0].latency[0].speedup > 0
    scored = rpnkit.eval(exported_seeded(), reference=model, class_names=seeded.CLASSES, **ANNOTATED)
    assert scored.passed and scored.bbox["AP"] > 0.5 and "too few photos (4)" in scored.verdict
    assert scored.segm["AP50"] > 0 and scored.segm == pytest.approx(scored.reference.segm, abs=1e-3)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("name", "needed"), [("verify", {}), ("bench", {}), ("eval", ANNOTATED)])
def test_a_live_model_in_the_place_of_the_file_is_refused(model, name, needed):
    with pytest.raises(InputError, match="must be the path"):
        getattr(rpnkit, name)(model, **needed)


@pytest.mark.parametrize("overrides", [{"nms_thresh": 0.6}, "nms_thresh=0.6", ["nms_thresh=0.6"]])
def test_set_takes_a_mapping_or_the_commands_own_texts(overrides):
    assert SourceOptions(overrides=overrides).open(small_spec(), True, Silent()).spec.proposals.nms_thresh == 0.6


def test_eval_sees_a_fault_in_our_pasting(model, monkeypatch):
    from rpnkit.runtime import detections

    paste = detections.paste
    monkeypatch.setattr(detections, "paste", lambda masks, boxes, *rest: paste(masks, boxes + 9, *rest))
    report = rpnkit.eval(exported_seeded(), reference=model, **ANNOTATED)
    assert report.bbox == pytest.approx(report.reference.bbox, abs=1e-3)
    assert report.segm["AP"] < report.reference.segm["AP"] / 2


def test_eval_takes_an_earlier_model_as_its_reference():
    annotated = ["--images", "photos", "--annotations", "instances.json", "--reference", exported_seeded()]
    assert command("eval", exported_seeded(), *annotated).status == 0
    result = command("eval", shifted("worse.onnx"), *annotated)
    assert result.status == 1 and result.out.splitlines()[-1].startswith("FAIL: Accuracy did not hold")


def test_a_model_that_is_wrong_only_at_a_batch_size_that_is_timed_fails(model):
    report = rpnkit.deploy(shifted("wrong.onnx", 4), data="photos", reference=model, output="out", seconds=0.01)
    assert not report.passed and "batch 4" in report.verdict and not Path("out/model.onnx").exists()


def test_the_baseline_gates_ap(model):
    def deploy(**options):
        common = {"data": "photos/1.png", "reference": model, "output": "out", "no_pytorch": True}
        return rpnkit.deploy(exported_seeded(), **common, **BRIEF, **options)

    old = deploy(**ANNOTATED).to_dict()
    old["models"][0]["latency"][0]["p50_ms"] *= 1000
    Path("same.json").write_text(json.dumps(old))
    old["accuracy"]["bbox"]["AP"] *= 2
    Path("better.json").write_text(json.dumps(old))
    assert "Accuracy held against the baseline" in deploy(baseline="same.json", **ANNOTATED).verdict
    assert "AP was not compared with the baseline" in deploy(baseline="better.json").verdict
    report = deploy(baseline="better.json", **ANNOTATED)
    assert not report.passed and [drop.status for drop in report.baseline_accuracy] == ["fell", "holds"]
    assert "Against the baseline" in Path("out/failed/report.html").read_text(encoding="utf-8")

    coco = read_json("instances.json")
    Path("instances.json").write_text(json.dumps(coco | {"annotations": coco["annotations"][1:]}))
    with pytest.raises(InputError, match="other annotations"):
        deploy(baseline="same.json", **ANNOTATED)


def test_assumed_settings_end_the_last_line_and_are_in_both_reports(model):
    source = rpnkit.frameworks.load_source(model).describe(assumed={"min_size": "192"})
    report = rpnkit.deploy(exported_seeded(), data="photos/1.png", reference=source, output="out", **BRIEF)
    stored = read_json("out/report.json")
    assert report.passed and stored["assumed"] == {"min_size": "192"}
    assert stored["verdict"].endswith("holds only for the assumed settings: min_size=192.")
    assert "<h1>Passed, only for the assumed settings" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_live_model_is_deployed_end_to_end_for_cuda(model):
    options = {"target": "cuda", "end_to_end": True, "class_names": seeded.CLASSES}
    report = rpnkit.deploy(model, data="photos", annotations="instances.json", output="out", **options, **BRIEF)
    (entry,) = report.models
    assert report.passed and report.accuracy.bbox["AP"] > 0.5, report.verdict
    assert entry.workload.shapes == {"photos": (1, 240, 320, 3)} and "SuppressLevels" in entry.stages_ms
    assert "cuda" in {rerun.bodies for rerun in entry.parity.reruns}
    shown = command("inspect", "out/model.onnx").out
    assert all(text in shown for text in ("cuda: in a stock", "End-to-end", "photos: uint8", "Mask pooling"))
    assert "90x70 photos" in command("bench", "out/model.onnx", "--image-size", "90x70", *QUICK).out


@pytest.mark.slow
def test_int8_is_calibrated_on_the_data_named_as_lossy_and_held_to_ap():
    shutil.copy(seeded.__file__, "narrow.py")
    Path("names.txt").write_text("\n".join(seeded.CLASSES))
    options = ["--precision", "int8", "--min-agreement", 0, "--class-names", "names.txt", "--max-drop", 1]
    result = command(
        "deploy",
        "narrow.py:mask_rcnn",
        "--data",
        "photos",
        "--annotations",
        "instances.json",
        "-o",
        "out",
        *options,
        *QUICK,
    )
    assert result.status == 0 and "label 2: 'vehicle'" in result.out and "Calibrating on 4 photo" in result.err
    assert read_spec("out/model.onnx").quantization.summary() in command("inspect", "out/model.onnx").out
    assert "<h1>Passed, as lossy INT8" in Path("out/report.html").read_text(encoding="utf-8")
    drop = read_json("out/report.json")["accuracy"]["drops"][0]
    assert drop["now"] < drop["before"]

import json
import sys
from pathlib import Path

import pytest

from rpnkit.runtime import Detections
from tests.cli.running import rpnkit, rpnkit_process
from tests.cli.small import QUICK, assert_refused, contents, fill_folder, read_json


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill_folder()


def bench(*arguments):
    result = rpnkit("bench", *arguments, *QUICK, "--json", "new.json")
    assert result.status == 0, result
    return result.out, read_json("new.json")


def test_a_post_processor_is_timed_beside_pytorch_at_each_batch_size():
    out, report = bench("rpn.onnx", "--data", "heads.npz", "--batch-size", 3)
    (model,), (pytorch,) = report["models"], report["pytorch"]
    assert (report["format_version"], report["kind"], report["passed"]) == (2, "bench", True)
    assert [timing["batch"] for timing in model["latency"]] == [1, 3]
    first = model["latency"][0]
    assert first["p50_ms"] <= first["p99_ms"] <= max(first["samples_ms"]) and first["runs"] == len(first["samples_ms"])
    assert first["speedup"] == pytest.approx(pytorch["p50_ms"] / first["p50_ms"], abs=1e-3)
    assert model["workload"]["inputs"] == ["heads.npz[0]", "heads.npz[1]"]
    assert list(model["stages_ms"]) == ["SelectCandidates", "SuppressLevels", "MergeLevels"]
    assert all(word in out for word in ("p50", "p99", "images/s", "vs PyTorch", "1 thread"))


def test_a_detector_s_parts_are_reported_apart_and_its_masks_are_pasted(monkeypatch):
    pasted, fields = [], Detections.coco_fields
    monkeypatch.setattr(Detections, "coco_fields", lambda *which: pasted.append(fields(*which)["segmentation"]))
    out, report = bench("toy.onnx", "--data", "photo.png")
    parts = report["models"][0]["latency"][0]["parts_ms"]
    assert list(parts) == ["pre-processing", "copies", "model", "post-processing"]
    assert [time > 0 for time in parts.values()] == [True, False, True, True]  # the CPU copies nothing
    assert all(name in out for name in parts) and pasted[0]["size"] == [48, 64]
    assert report["pytorch"] == [] and "--reference" in report["steps"][-1]["detail"]


@pytest.mark.parametrize(
    ("arguments", "name", "shape"),
    [
        (["rpn.onnx"], "objectness_0", [1, 3, 100, 168]),
        (["rpn.onnx", "--image-size", "64x96"], "deltas_2", [1, 12, 2, 3]),
        (["rpn.onnx", "--shape", "objectness_0:[1,3,8,8]", "objectness_1:[1,3,5,5]"], "deltas_1", [1, 12, 5, 5]),
        (["toy.onnx"], "images", [1, 3, 96, 128]),
        (["toy.onnx", "--image-size", "1920x1080"], "images", [1, 3, 160, 96]),
        (["toy.onnx", "--shape", "images:1x3x32x64"], "images", [1, 3, 32, 64]),
    ],
)
def test_with_no_data_the_input_is_made_up_and_the_report_says_so(arguments, name, shape):
    out, report = bench(*arguments, "--no-pytorch")
    workload = report["models"][0]["workload"]
    assert workload["made_up"] and workload["shapes"][name] == shape and "made up" in out


def test_two_models_of_one_name_are_told_apart():
    Path("other").mkdir()
    Path("other/toy.onnx").write_bytes(Path("toy.onnx").read_bytes())
    assert [model["name"] for model in bench("toy.onnx", "other/toy.onnx")[1]["models"]] == [
        "toy.onnx",
        "other/toy.onnx",
    ]


def test_without_pytorch_the_report_says_that_it_was_not_timed():
    result = rpnkit_process("bench", "rpn.onnx", *QUICK, "--json", "r.json", "--html", "r.html", without=["torch"])
    assert result.status == 0 and "not run  time PyTorch: PyTorch or torchvision is not installed" in result.out
    assert read_json("r.json")["steps"][-1]["status"] == "not run" and Path("r.html").exists()


@pytest.mark.parametrize(("factor", "status", "verdict"), [(1e3, 0, "PASS: Nothing is slower"), (1e-3, 1, "FAIL: toy")])
def test_the_baseline_decides_the_exit_status(factor, status, verdict):
    old = bench("toy.onnx")[1]
    old["models"][0]["latency"][0]["p50_ms"] *= factor
    Path("old.json").write_text(json.dumps(old))
    result = rpnkit("bench", "toy.onnx", *QUICK, "--baseline", "old.json", "--json", "new.json", "--html", "new.html")
    assert result.status == status and verdict in result.out
    assert [row["passed"] for row in read_json("new.json")["baseline"]] == [status == 0]
    assert_refused(rpnkit("bench", "toy.onnx", *QUICK, "--baseline", "old.json", "--image-size", "9x9"), "input shape")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.onnx"], "does not exist"),
        (["rpn.onnx", "spec.json"], "not an ONNX model"),
        (["rpn.onnx", "toy.onnx"], "different inputs"),
        (["toy.onnx", "--reference", "spec.json"], "different inputs"),
        (["rpn.onnx", "--data", "photo.png"], "not photos"),
        (["rpn.onnx", "--data", "heads.npz", "--image-size", "9x9"], "--image-size cannot be used with --data"),
        (["rpn.onnx", "--set", "min_size=1"], "without --reference"),
        (["rpn.onnx", "--seconds", "nan"], "--seconds"),
        (["rpn.onnx", "--batch-size", "0"], "--batch-size is 0"),
        (["rpn.onnx", "--device", "tpu"], "Unknown device"),
        (["rpn.onnx", "--baseline", "absent.json"], "not a file"),
        (["rpn.onnx", "--baseline", "photo.png"], "not a JSON report"),
        (["rpn.onnx", "--baseline", "spec.json", "--json", "spec.json"], "would overwrite"),
        (["rpn.onnx", "--json", "a", "--html", "a"], "one file"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(arguments, cause):
    before = contents(".")
    assert_refused(rpnkit("bench", *arguments), cause)
    assert contents(".") == before


def test_pytorch_gets_the_same_threads_and_then_its_own_back(monkeypatch):
    torch, counts = sys.modules["torch"], []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    bench("rpn.onnx", "--data", "heads.npz")
    assert counts == [1, 7]

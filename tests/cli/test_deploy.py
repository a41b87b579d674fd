"""`deploy` and `demo`. tests/cli/test_deploy_engines.py has what happens on a GPU."""

import errno
import json
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import rpnkit.export as export_package
from rpnkit.evaluate.data.samples import sha256
from rpnkit.runtime import read_spec
from rpnkit.runtime.formats.sidecar import read_engine
from rpnkit.workflows.deploy import engines as deployment_engines
from support.cases import SAMPLE, hard_case, missing, read_case, shared
from support.models import exported, exported_detector
from tests.cli.running import rpnkit, rpnkit_process
from tests.cli.small import QUICK, SPEC, assert_refused, contents, fill_folder, read_json
from tests.conftest import HAS_GPU
from tests.runtime.backends import fake_gpu

NO_TENSORRT = ("tensorrt", "tensorrt_rtx")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill_folder()


@pytest.fixture
def exports(monkeypatch):
    """Takes each export from the tests' cache, and builds no engine. Lists what was exported."""
    done = []

    def to_onnx(source, path, **options):
        done.append(source.exportable)
        return read_spec(shutil.copy(exported(source.exportable), path))

    monkeypatch.setattr(export_package, "to_onnx", to_onnx)
    monkeypatch.setattr("rpnkit.plugins.toolkit.find_spec", lambda name: None)
    return done


def deploy(source, *arguments):
    return rpnkit("deploy", source, "--data", "heads.npz", "-o", "out", *QUICK, *arguments)


def steps(path="out/report.json"):
    return {step["name"]: step["status"] for step in read_json(path)["steps"]}


def test_with_no_tensorrt_the_rest_is_done_and_the_install_line_is_shown(exports):
    result = deploy("spec.json")
    assert result.status == 0 and exports == [SPEC]
    assert sorted(path.name for path in Path("out").iterdir()) == ["model.onnx", "report.html", "report.json"]
    assert steps() == {
        **dict.fromkeys(["reference", "export", "verify model.onnx", "time model.onnx", "time PyTorch"], "done"),
        **dict.fromkeys(["build plain engine", "build merge engine", "build fused engine"], "not run"),
    }
    assert "pip install '.[tensorrt]'" in result.out and "PASS: model.onnx: 80 of 80 boxes match" in result.out
    report = read_json("out/report.json")
    assert report["models"][0]["file"] == "out/model.onnx" and report["command"][:2] == ["rpnkit", "deploy"]
    assert tempfile.gettempdir() not in json.dumps(report)


def test_a_failed_check_exits_1_and_replaces_no_earlier_deployment(exports):
    wrong = ["rpn.onnx", "--reference", "spec.json", "--set", "nms_thresh=0.3"]
    result = deploy(*wrong, "--dump", "dump")
    assert result.status == 1 and "FAIL: model.onnx" in result.out and "nms_thresh" in result.out
    assert not Path("out/model.onnx").exists()
    assert Path("out/failed/model.onnx").read_bytes() == Path("rpn.onnx").read_bytes()
    assert not read_json("out/report.json")["passed"] and steps()["time model.onnx"] == "not run"
    assert list(Path("dump").iterdir())

    shutil.rmtree("out")
    assert deploy("rpn.onnx").status == 0
    before = contents("out")
    assert deploy(*wrong).status == 1
    assert before.items() < contents("out").items() and not read_json("out/failed/report.json")["passed"]


def test_a_saved_reference_is_deployed_against_with_no_pytorch(exports):
    assert deploy("spec.json", "--save-reference", "saved.npz", "--save-onnx", "lowered.onnx").status == 0
    assert Path("lowered.onnx").exists()
    arguments = ["out/model.onnx", "--reference", "saved.npz", "-o", "out", *QUICK, "--json", "again.json"]
    inode = Path("out/model.onnx").stat().st_ino
    result = rpnkit_process("deploy", *arguments, without=["torch", "torchvision", *NO_TENSORRT])
    assert result.status == 0 and Path("out/model.onnx").stat().st_ino == inode
    assert [steps("again.json")[name] for name in ("export", "verify model.onnx", "time PyTorch")] == [
        "not run",
        "done",
        "not run",
    ]


def test_an_engine_of_another_model_never_stays(exports):
    Path("out").mkdir()
    fake_gpu.write_engine(Path("toy.onnx"), Path("out/model.plan"), "plain")
    assert "model.plan was removed" in deploy("rpn.onnx").out
    assert not list(Path("out").glob("model.plan*"))


@pytest.mark.parametrize(("in_place", "records_hash", "stays"), [(0, 1, True), (1, 0, True), (0, 0, False)])
def test_an_earlier_engine_of_the_same_model_stays(exports, in_place, records_hash, stays):
    Path("out").mkdir()
    sidecar = fake_gpu.write_engine(Path("rpn.onnx"), Path("out/model.plan"), "plain")
    sidecar = sidecar.replace(onnx_sha256=sha256("rpn.onnx") if records_hash else None)
    Path("out/model.plan.json").write_text(sidecar.model_dump_json())
    assert deploy(shutil.copy("rpn.onnx", "out/model.onnx") if in_place else "rpn.onnx").status == 0
    assert Path("out/model.plan").exists() == stays


@pytest.mark.parametrize("where", ["workflows.deploy.deployment.save_reference", "plugins.build_job.JOB"])
def test_a_full_temporary_folder_is_an_error_and_changes_nothing(monkeypatch, where):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    if not any(map(find_spec, NO_TENSORRT)):
        missing("needs tensorrt or tensorrt-rtx")
    Path("out").mkdir()
    fake_gpu.write_engine(Path("toy.onnx").rename("out/model.onnx"), Path("out/model.plan"), "plain")
    before = contents(".")
    monkeypatch.setattr(f"rpnkit.{where}", "/dev/full" if where.endswith("JOB") else full)
    assert_refused(deploy("rpn.onnx"), "TMPDIR")
    assert contents(".") == before


def test_a_slowdown_fails_the_deployment(exports):
    assert deploy("rpn.onnx", "--no-pytorch").status == 0
    old = read_json("out/report.json")
    old["models"][0]["latency"][0]["p50_ms"] /= 1000
    Path("old.json").write_text(json.dumps(old))
    result = deploy("rpn.onnx", "--baseline", "old.json")
    assert result.status == 1 and steps("out/failed/report.json")["baseline"] == "failed"
    assert_refused(deploy("spec.json", "--baseline", "old.json", "--precision", "fp16"), "precision")
    assert not exports


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interruption_or_a_full_disk_leaves_the_old_outputs(exports, monkeypatch, fault):
    assert deploy("spec.json").status == 0
    before = contents(".")

    def fail_halfway(source, target):
        target.write(b"half")
        raise fault

    monkeypatch.setattr(shutil, "copyfileobj", fail_halfway)
    assert deploy("rpn.onnx").status == (2 if isinstance(fault, OSError) else 130)
    assert contents(".") == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.json"], "There is no file absent.json"),
        (["model.plan"], "an engine already"),
        (["toy.onnx"], "verified against the model that it came from"),
        (["rpn.onnx", "--precision", "fp16"], "--precision cannot be used"),
        (["rpn.onnx", "--target", "cuda"], "--target cannot be used"),
        (["spec.json", "--min-agreement", "0"], "without --precision int8"),
        (["spec.json", "--end-to-end"], "not photos"),
        (["spec.json", "--set", "nms_tresh=0.5"], "nms_thresh"),
        (["spec.json", "--set", "aspect_ratios=[1]"], "heads.npz"),
        (["spec.json", "--set", "min_size=9999"], "finds nothing"),
        (["spec.json", "--data", "absent.npz"], "does not exist"),
        (["spec.json", "--data", "cut.npz"], "truncated"),
        (["spec.json", "--data", "photo.png"], "not photos"),
        (["spec.json", "--require", "tensorrt"], "pip install '.[tensorrt]'"),
        (["spec.json", "--image-size", "big"], "Cannot read the image size"),
        (["spec.json", "--inline", "--save-onnx", "a.onnx"], "without --inline"),
        (["spec.json", "--lowering", "merge", "--set", "pre_nms_top_n=6000"], "cannot be exact"),
        (["spec.json", "--annotations", "spec.json"], "not photos"),
        (["spec.json", "--max-drop", "0"], "without --annotations"),
        (["spec.json", "--baseline", "spec.json"], "not a JSON report"),
        (["spec.json", "--device", "gpu"], "Unknown device"),
        (["spec.json", "-o", "photo.png"], "not a folder"),
        (["spec.json", "--dump", "photo.png"], "not a folder"),
        (["spec.json", "--json", "spec.json"], "would overwrite"),
        (["spec.json", "--save-reference", "heads.npz"], "would overwrite"),
        (["spec.json", "--html", "out/model.onnx"], "one file"),
        (["rpn.onnx", "--save-onnx", "rpn.onnx"], "would overwrite"),
    ],
)
def test_bad_input_is_refused_before_the_export(exports, arguments, cause):
    Path("cut.npz").write_bytes(Path("heads.npz").read_bytes()[:999])
    before = contents(".")
    assert_refused(deploy(*arguments), cause)
    assert not exports and contents(".") == before and not Path("out").exists()


def test_the_default_range_grows_to_hold_the_data():
    spec, engines = read_spec("rpn.onnx"), deployment_engines.EngineOptions()
    large = {name: array.shape for name, array in hard_case(SPEC, "plain", size=(64, 1600), batch=5).feeds.items()}
    bounds, default = (options.profile(spec)["deltas_0"] for options in (engines.widened(spec, [large]), engines))
    assert (bounds.min, bounds.opt, bounds.max) == (default.min, (5, 12, 8, 200), (5, 12, 168, 200))


def assert_engine_was_built(folder, out):
    if not any(map(find_spec, NO_TENSORRT)):
        missing("needs tensorrt or tensorrt-rtx")
    assert read_engine(f"{folder}/model.plan")[1].model == read_spec(f"{folder}/model.onnx")
    if not HAS_GPU:
        assert "not run  verify plain engine: There is no usable NVIDIA GPU" in out and "built but never run" in out
        engine = read_json(f"{folder}/report.json")["models"][1]
        assert (engine["file"], engine["device"], engine["parity"]) == (f"{folder}/model.plan", None, None)


def test_the_demo_writes_a_verified_model_an_engine_and_both_reports():
    result = rpnkit("demo", "--threads", 1)
    assert result.status == 0 and "1,000 of 1,000 boxes match" in result.out
    assert read_json("demo/report.json")["models"][0]["latency"][0]["speedup"] and Path("demo/report.html").exists()
    assert_engine_was_built("demo", result.out)


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
@pytest.mark.parametrize("option", [("--require", "tensorrt"), ("--device", "cuda")])
def test_asking_for_a_missing_gpu_is_an_error(option):
    result = rpnkit("demo", *option)
    assert result.status == 2 and not result.out and not Path("demo").exists()


@pytest.mark.slow
def test_real_head_outputs_pass(exports):
    Path("real.json").write_text(json.dumps(read_case(SAMPLE).spec.to_dict()))
    result = rpnkit("deploy", "real.json", "--data", shared("heads"), "-o", "out", *QUICK)
    assert result.status == 0 and "4,000 of 4,000 boxes match" in result.out
    assert read_json("out/report.json")["models"][0]["workload"]["shapes"]["objectness_0"] == [1, 3, 200, 336]


@pytest.mark.slow
def test_a_mask_r_cnn_passes_on_photos_and_keeps_its_ap():
    coco = read_json(shared("coco/instances.json"))
    coco["images"] = coco["images"][:5]
    coco["annotations"] = [a for a in coco["annotations"] if a["image_id"] in [image["id"] for image in coco["images"]]]
    Path("instances.json").write_text(json.dumps(coco))
    Path("photos").mkdir()
    for image in coco["images"]:
        shutil.copy(shared("coco/images") / image["file_name"], "photos")
    reference = ["--reference", f"{shared('detector/small_detector.py')}:mask_rcnn", "--annotations", "instances.json"]
    result = rpnkit("deploy", exported_detector(), "--data", "photos", "-o", "out", *reference, *QUICK)
    assert result.status == 0, result
    report = read_json("out/report.json")
    model, accuracy = report["models"][0], report["accuracy"]
    assert {stage["status"] for stage in model["parity"]["stages"]} == {"agrees"} and model["latency"][0]["speedup"]
    assert {"networks", "MultiLevelRoiAlign", "SelectDetections"} < set(model["stages_ms"])
    for task in ("bbox", "segm"):
        np.testing.assert_allclose(accuracy[task]["AP"], accuracy["reference"][task]["AP"], atol=1e-3)
        assert f"{task} AP" in Path("out/report.html").read_text(encoding="utf-8")
    assert_engine_was_built("out", result.out)

"""Which engine `deploy` keeps, with stand-ins for the GPU, for TensorRT and for the clock."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

from rpnkit.errors import RequirementError
from rpnkit.evaluate.speed.stopwatch import Stopwatch
from rpnkit.plugins import BuildResult
from rpnkit.plugins.toolkit import Toolkit
from rpnkit.runtime.backends import cuda
from rpnkit.runtime.formats.sidecar import read_engine
from rpnkit.workflows.deploy import deployment
from rpnkit.workflows.deploy import engines as deployment_engines
from support.cases import missing
from tests.cli.running import rpnkit
from tests.cli.small import assert_refused, fill_folder, read_json
from tests.runtime.backends import fake_gpu


def shifted(path):
    """A copy of the model whose boxes are a pixel off."""
    model = onnx.load(path)
    outputs = next(node.output for node in model.graph.node if "boxes" in node.output)
    outputs[list(outputs).index("boxes")] = "right"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1), "pixel"))
    model.graph.node.append(onnx.helper.make_node("Add", ["right", "pixel"], ["boxes"]))
    onnx.save(model, "shifted.onnx")
    return Path("shifted.onnx")


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    """Takes each lowering's fate: its milliseconds, or "wrong", "aborts" or "will not load"."""
    if not find_spec("tensorrt_rtx"):
        missing("needs tensorrt-rtx")
    monkeypatch.chdir(tmp_path)
    fill_folder()
    real, driver, time, fates = import_module("tensorrt_rtx"), fake_gpu.Driver(), Stopwatch.time, {}
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    toolkit = Toolkit("tensorrt", fake_gpu.VERSION, cuda.find_gpu())
    monkeypatch.setattr(deployment_engines, "find_toolkit", lambda gpu: toolkit)

    def build_engine(model, plan, lowering, timing_cache, device, **profile):
        if (fate := fates[lowering]) == "aborts":
            raise RequirementError(f"The builder crashed on {model}.")
        sidecar = fake_gpu.write_engine(shifted(model) if fate == "wrong" else model, plan, lowering, **profile)
        tensorrt = fake_gpu.tensorrt_like(real, driver, sidecar.profile, loads=fate != "will not load")
        monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
        return BuildResult(lowering, 0, sidecar.profile, toolkit)

    def scripted(stopwatch, models):
        return [
            [timing.replace(p50_ms=fates.get(model.lowering, 9)) for timing in timings]
            for (model, _), timings in zip(models, time(stopwatch, models), strict=True)
        ]

    monkeypatch.setattr(deployment, "build_engine", build_engine)
    monkeypatch.setattr(Stopwatch, "time", scripted)

    def run(*arguments, **given):
        fates.update(given)
        quick = ["--seconds", 0.01, "--threads", 1, "--no-pytorch"]
        result = rpnkit("deploy", "rpn.onnx", "--data", "heads.npz", "-o", "out", *quick, *arguments)
        assert not driver.blocks and not driver.retained  # every engine was closed
        return result

    return run


@pytest.mark.parametrize(
    ("fused", "merge", "plain", "kept"),
    [
        (1, 2, 3, "fused"),
        (3, 1, 2, "merge"),
        ("wrong", 3, 2, "plain"),
        ("aborts", 2, "will not load", "merge"),
    ],
)
def test_the_fastest_engine_that_passes_is_kept_and_all_are_reported(deploy, fused, merge, plain, kept):
    result = deploy("--require", "tensorrt", "--max-batch", 3, fused=fused, merge=merge, plain=plain)
    assert result.status == 0 and f"model.plan, the {kept} engine: 80 of 80 boxes match" in result.out
    assert read_engine("out/model.plan")[1].lowering == kept
    report = read_json("out/report.json")
    (engine,) = [model for model in report["models"][1:] if model["file"]]
    assert (engine["lowering"], engine["device"], report["environment"]["gpu"]) == (kept, "cuda:0", "Fake GPU")
    assert [timing["batch"] for timing in engine["latency"]] == [1, 2, 3] == engine["parity"]["batch_sizes"]
    failed = {step["name"] for step in report["steps"] if step["status"] == "failed"}
    steps = {"wrong": "verify", "aborts": "build", "will not load": "run"}
    fates = {"fused": fused, "merge": merge, "plain": plain}
    assert failed == {f"{steps[fate]} {lowering} engine" for lowering, fate in fates.items() if fate in steps}
    assert all(f"{lowering} engine" in Path("out/report.html").read_text(encoding="utf-8") for lowering in fates)


def test_every_batch_size_that_an_engine_serves_is_verified_though_it_is_not_timed(deploy):
    assert deploy("--lowering", "plain", "--max-batch", 5, "--batch-size", 1, plain=1).status == 0
    assert read_json("out/report.json")["models"][1]["parity"]["batch_sizes"] == [1, 2, 3, 4, 5]


def test_engines_that_all_give_wrong_boxes_fail_the_deployment(deploy):
    result = deploy(fused="wrong", merge="aborts", plain="wrong")
    assert result.status == 1 and "FAIL: plain engine" in result.out
    assert not list(Path("out").rglob("*.plan")) and not Path("out/model.onnx").exists()


@pytest.mark.parametrize(("require", "status"), [((), 0), (("--require", "tensorrt"), 2)])
def test_no_engine_at_all_is_an_error_only_when_one_is_required(deploy, require, status):
    assert deploy(*require, fused="aborts", merge="aborts", plain="will not load").status == status
    assert read_json("out/report.json")["passed"] == (status == 0) and not list(Path("out").rglob("*.plan"))


def test_one_lowering_can_be_asked_for_and_its_engine_benched_and_inspected(deploy):
    assert deploy("--lowering", "merge", merge=1).status == 0
    assert "the merge lowering" in rpnkit("inspect", "out/model.plan").out
    timed = rpnkit("bench", "out/model.plan", "rpn.onnx", "--seconds", 0.01, "--threads", 1).out
    assert "TensorRT (merge) on cuda:0" in timed and "copies" in timed and "PyTorch on cpu" in timed
    assert_refused(rpnkit("bench", "out/model.plan", "--batch-size", 5), "--max-batch 5")
    assert deploy("--lowering", "plain", "--json", "old.json", plain=1).status == 0
    result = deploy("--lowering", "plain", "--baseline", "old.json", plain=1e6)
    assert result.status == 1 and "FAIL: plain engine is" in result.out


@pytest.mark.parametrize(
    ("option", "cause"),
    [(("--image-size", "640x640"), "outside the engines' range"), (("--batch-size", 9), "--max-batch 9")],
)
def test_what_the_engines_could_not_run_is_refused_first(deploy, option, cause):
    assert_refused(deploy(*option), cause)


@pytest.mark.tensorrt
def test_on_a_real_gpu_every_engine_that_builds_passes(tmp_path):
    assert rpnkit("demo", "-o", tmp_path, "--require", "tensorrt").status == 0
    report = read_json(tmp_path / "report.json")
    assert [step for step in report["steps"] if step["status"] == "failed"] == []
    assert len(report["models"]) > 1 and all(model["latency"] for model in report["models"])

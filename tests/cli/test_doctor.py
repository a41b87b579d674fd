import os
import sys
from importlib import import_module

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file

from rpnkit import reference
from rpnkit.plugins.toolkit import Toolkit
from rpnkit.runtime import read_spec
from rpnkit.runtime.backends import cuda
from rpnkit.workflows.doctor import examination, probes, sample
from support.cases import assert_same_proposals, read_case
from support.models import exported
from tests.cli.running import rpnkit, rpnkit_process
from tests.conftest import HAS_GPU
from tests.plugins.test_build import rtx  # noqa: F401 (a fixture)
from tests.runtime.backends import fake_gpu


def rows(result):
    return {line[5:25].strip(): (line[:5].strip(), line[25:]) for line in result.out.split("\n\n")[0].splitlines()}


@pytest.fixture
def in_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(examination, "_probe_apart", probes.run_probe)


@pytest.fixture
def driver(monkeypatch, in_process):
    monkeypatch.setattr(cuda, "_driver", lambda fake=fake_gpu.Driver(): fake)  # noqa: B008
    monkeypatch.setitem(sys.modules, "triton", None)
    return cuda._driver()


def test_the_bundled_answer_is_the_references_and_no_tie_decides_it():
    spec, inputs, answer = read_spec(sample.MODEL), sample.sample_inputs(), load_file(sample.ANSWER)
    assert spec.proposals == read_case(sample.HEADS).spec
    *heads, sizes = (torch.from_numpy(inputs[name]) for name in spec.input_names)
    expected = reference.propose(spec.proposals, heads[:5], heads[5:], sizes)
    assert_same_proposals([answer[name] for name in spec.output_names], expected)
    best = [logits.flatten().sort(descending=True).values[: spec.proposals.top_k + 1] for logits in heads[:5]]
    assert all(len(logits.unique()) == len(logits) for logits in best)
    assert (np.diff(answer["scores"]) < 0).all()


@pytest.mark.slow
def test_the_bundled_model_has_every_body_that_an_export_has():
    bundled, fresh = (onnx.load(path).functions for path in (sample.MODEL, exported(read_case(sample.HEADS).spec)))
    assert {f.name for f in bundled} == {f.name for f in fresh}, "run python -m scripts.bundle_sample"


@pytest.mark.parametrize(("name", "error"), [("boxes", 0.05), ("scores", 0.001), ("counts", -1), ("boxes", np.nan)])
def test_one_wrong_value_fails_the_answer(name, error):
    outputs = {name: array.copy() for name, array in load_file(sample.ANSWER).items()}
    outputs[name].flat[-1] += error
    with pytest.raises(sample.WrongAnswerError, match=name):
        sample.check_answer(outputs)


@pytest.mark.slow
@pytest.mark.usefixtures("rtx")
@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_a_machine_with_no_gpu_and_no_torch_passes_on_its_cpu(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = rpnkit_process("doctor", without=["torch"], env=os.environ | {"PYTHONPATH": path})
    assert result.status == 0 and "PASS. The sample ran on: CPU provider." in result.out, result.out + result.err
    assert [subject for subject, (mark, _) in rows(result).items() if mark == "ok"] == [
        "ONNX Runtime",
        "CPU provider",
        "TensorRT",
        "plain lowering",
    ]
    assert "nvidia-smi" in rows(result)["GPU"][1] and "no GPU to run it" in rows(result)["plain lowering"][1]


def test_a_probe_that_aborts_is_a_finding(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, b'libcudnn is missing'); os._exit(7)")
    monkeypatch.syspath_prepend(tmp_path)
    result = rpnkit("doctor")
    assert result.status == 1 and "status 7" in rows(result)["CUDA provider"][1] and "libcudnn is" in result.out


def test_a_machine_that_can_run_nothing_fails_with_the_install_lines(in_process, monkeypatch):
    for name in ("onnxruntime", "tensorrt", "tensorrt_rtx", "cuda"):
        monkeypatch.setitem(sys.modules, name, None)
    result = rpnkit("doctor")
    assert result.status == 1 and "Nothing here can run" in result.out and "pip install '.[cpu]'" in result.out


def test_a_driver_for_cuda_12_is_given_the_extras_for_it(driver, monkeypatch):
    driver.version = 12040
    for name in ("onnxruntime", "tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    found = rows(rpnkit("doctor"))
    assert "'.[gpu-cu12]'" in found["CUDA provider"][1] and "'.[tensorrt-cu12]'" in found["TensorRT"][1]


@pytest.mark.usefixtures("rtx")
def test_an_old_driver_fails_with_the_package_to_install(driver, monkeypatch):
    driver.version = 12040
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    result = rpnkit("doctor")
    assert result.status == 1 and rows(result)["Driver"] == ("ok", "It runs CUDA up to 12.4.")
    assert rows(result)["TensorRT"][0] == "FAIL" and "[rtx-cu12]" in rows(result)["TensorRT"][1]
    assert rpnkit("doctor", "--device", "cuda:1").status == 2


@pytest.mark.usefixtures("rtx")
def test_each_lowering_is_built_on_the_chosen_gpu_and_a_wrong_one_fails(driver, tmp_path, monkeypatch):
    model = onnx.load(sample.MODEL)
    outputs = next(node.output for node in model.graph.node if "boxes" in node.output)
    outputs[list(outputs).index("boxes")] = "right"
    model.graph.node.append(onnx.helper.make_node("Floor", ["right"], ["boxes"]))
    onnx.save(model, wrong := tmp_path / "wrong.onnx")

    def build_engine(model, plan, lowering, shapes, device):
        sidecar = fake_gpu.write_engine(wrong if lowering == "merge" else model, plan, lowering, shapes=shapes)
        tensorrt = fake_gpu.tensorrt_like(import_module("tensorrt_rtx"), driver, sidecar.profile)
        monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
        assert device == "cuda:1"

    driver.gpus = 2
    monkeypatch.setattr(probes, "build_engine", build_engine)
    monkeypatch.setattr(Toolkit, "refusal", lambda toolkit, lowering: None)
    result = rpnkit("doctor", "--device", "cuda:1")
    assert [rows(result)[f"{name} lowering"][0] for name in ("fused", "merge", "plain")] == ["ok", "FAIL", "ok"]
    assert result.status == 1 and "wrong answer" in result.out and set(driver.gpu_of_stream.values()) == {1}

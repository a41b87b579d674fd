from types import SimpleNamespace

import onnxruntime
import pytest

from rpnkit.errors import RequirementError
from rpnkit.runtime import load
from rpnkit.runtime.backends import requirements
from rpnkit.runtime.backends.cuda import Gpu


def check_onnxruntime(monkeypatch, built_for, gpu):
    monkeypatch.setattr(requirements, "find_gpu", lambda index: gpu)
    requirements.check_onnxruntime(SimpleNamespace(__version__="1.32.0", cuda_version=built_for), 0)


@pytest.mark.parametrize(("built_for", "driver"), [("13.0", 13000), ("12.8", 12000), ("12.2", 13010)])
def test_only_the_major_versions_of_cuda_must_fit(monkeypatch, built_for, driver):
    check_onnxruntime(monkeypatch, built_for, Gpu("T4", 75, driver))
    assert requirements.tensorrt_obstacle("tensorrt", int(built_for[:2]), Gpu("T4", 75, driver)) is None


@pytest.mark.parametrize(
    ("built_for", "gpu", "message"),
    [
        ("13.0", Gpu("L4", 89, 12090), r"CUDA 13, but the driver runs only CUDA 12\.9.*release 580.*\[gpu-cu12\]"),
        ("12.8", Gpu("L4", 89, 11080), r"only CUDA 11\.8\. Update the NVIDIA driver to release 525 or later\.$"),
        ("13.0", Gpu("V100", 70, 13000), r"no longer supports the V100.*\[gpu-cu12\]"),
    ],
)
def test_onnx_runtime_for_a_newer_cuda_is_refused_with_what_to_install(monkeypatch, built_for, gpu, message):
    with pytest.raises(RequirementError, match=message):
        check_onnxruntime(monkeypatch, built_for, gpu)


@pytest.mark.parametrize(("built_for", "message"), [("13.0", r"only CUDA 12\.4.*torch 2\.10"), (None, "no CUDA")])
def test_a_torch_that_cannot_use_the_gpu_is_refused(monkeypatch, built_for, message):
    monkeypatch.setattr(requirements, "find_gpu", lambda index: Gpu("L4", 89, 12040))
    with pytest.raises(RequirementError, match=message):
        requirements.check_torch(SimpleNamespace(__version__="2.14", version=SimpleNamespace(cuda=built_for)), 0)


def test_the_cuda_of_pips_tensorrt_is_read_from_its_metadata(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    (tmp_path / "tensorrt_rtx_cu12_libs-1.7.dist-info").mkdir()
    assert [requirements.tensorrt_cuda_major(package) for package in requirements.EXTRAS] == [None, 12]


@pytest.mark.parametrize(
    ("gpu", "extra"),
    [(Gpu("L4", 89, 13000), "gpu"), (Gpu("L4", 89, 12090), "gpu-cu12"), (Gpu("V100", 70, 13000), "gpu-cu12")],
)
def test_the_extra_that_is_advised_can_start_on_that_gpu(gpu, extra):
    assert requirements.fitting_extra("gpu", gpu) == extra


def test_loading_on_cuda_refuses_an_old_driver_before_it_reads_the_model(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0", raising=False)
    monkeypatch.setattr(requirements, "find_gpu", lambda index: Gpu("L4", 89, 12040))
    with pytest.raises(RequirementError, match=r"only CUDA 12\.4.*\[gpu-cu12\]"):
        load("never-read.onnx", "cuda")

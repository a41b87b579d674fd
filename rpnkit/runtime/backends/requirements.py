"""Whether the installed GPU packages can start on this machine, and what to install if they cannot.

A package that is built for CUDA N.x runs on any driver for CUDA N.0 or later, so only major versions are compared.
"""

from importlib.metadata import distributions
from typing import Any

from rpnkit.errors import RequirementError
from rpnkit.runtime.backends.cuda import Gpu, find_gpu
from rpnkit.runtime.formats.sidecar import Package

EXTRAS: dict[Package, str] = {"tensorrt": "tensorrt", "tensorrt_rtx": "rtx"}
TITLES: dict[Package, str] = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}

_FIRST_DRIVER = {12: 525, 13: 580}  # the driver release that each CUDA major version came with
_OLDEST_EXTRAS = 12  # rpnkit has extras for no earlier CUDA
_OLDEST_GPU_OF_CUDA_13 = 75  # Turing


def check_onnxruntime(onnxruntime: Any, index: int) -> None:
    """Raise if that GPU or its driver is too old for this build of ONNX Runtime."""
    if not (built_for := getattr(onnxruntime, "cuda_version", None)):
        return
    try:
        gpu = find_gpu(index)
    except RequirementError:
        return  # ONNX Runtime says for itself why it cannot start
    major = _major(built_for)
    instead = (
        "pip uninstall onnxruntime-gpu nvidia-cudnn-cu13 && pip install '.[gpu-cu12]', "
        "which takes onnxruntime-gpu 1.26 or earlier"
    )
    if problem := _old_driver(f"onnxruntime-gpu {onnxruntime.__version__}", major, gpu, instead):
        raise RequirementError(problem)
    if major >= 13 and gpu.compute_capability < _OLDEST_GPU_OF_CUDA_13:
        raise RequirementError(
            f"onnxruntime-gpu {onnxruntime.__version__} is built for CUDA {major}, which no longer supports the "
            f"{gpu.name}. In rpnkit's folder, run: {instead}."
        )


def check_torch(torch: Any, index: int) -> None:
    """Raise unless this build of PyTorch can use that GPU."""
    if not torch.version.cuda:
        raise RequirementError(f"torch {torch.__version__} has no CUDA support. Install a CUDA build of it.")
    instead = "pip install '.[export,gpu-cu12]', which takes torch 2.10"
    if problem := _old_driver(f"torch {torch.__version__}", _major(torch.version.cuda), find_gpu(index), instead):
        raise RequirementError(problem)


def tensorrt_cuda_major(package: Package) -> int | None:
    """The CUDA that pip's TensorRT is built for. None for one that came with the system, and so with its driver."""
    majors = [major for major in range(_OLDEST_EXTRAS, 20) if any(distributions(name=f"{package}_cu{major}_libs"))]
    return max(majors, default=None)


def tensorrt_obstacle(package: Package, cuda_major: int | None, gpu: Gpu) -> str | None:
    """Why a TensorRT that is built for `cuda_major` cannot start on `gpu`, or None if it can."""
    if cuda_major is None:
        return None
    name = package.replace("_", "-")
    parts = " ".join(f"{name}-cu{cuda_major}{part}" for part in ("", "-libs", "-bindings"))
    instead = f"pip uninstall {name} {parts} && pip install '.[{EXTRAS[package]}-cu12]', which takes {name}-cu12"
    return _old_driver(f"The installed {TITLES[package]}", cuda_major, gpu, instead)


def fitting_extra(extra: str, gpu: Gpu) -> str:
    """`extra`, or its twin for CUDA 12 if `gpu` or its driver is too old for CUDA 13."""
    takes_cuda_13 = gpu.cuda_version >= 13000 and gpu.compute_capability >= _OLDEST_GPU_OF_CUDA_13
    return extra if takes_cuda_13 else f"{extra}-cu12"


def _old_driver(subject: str, cuda_major: int, gpu: Gpu, instead: str) -> str | None:
    driver_major = gpu.cuda_version // 1000
    if cuda_major <= driver_major:
        return None
    release = f" to release {_FIRST_DRIVER[cuda_major]} or later" if cuda_major in _FIRST_DRIVER else ""
    other_way = f", or in rpnkit's folder, run: {instead}" if driver_major >= _OLDEST_EXTRAS else ""
    return (
        f"{subject} is built for CUDA {cuda_major}, but the driver runs only CUDA {gpu.cuda_release}. "
        f"Update the NVIDIA driver{release}{other_way}."
    )


def _major(version: str) -> int:
    return int(version.partition(".")[0])

"""Opening an engine, with the TensorRT and the GPU that it was built for."""

from functools import cache
from importlib import import_module
from typing import Any

from rpnkit.errors import InputError, RequirementError, require
from rpnkit.files import StrPath
from rpnkit.runtime.backends.cuda import Gpu
from rpnkit.runtime.backends.requirements import EXTRAS, TITLES, tensorrt_cuda_major, tensorrt_obstacle
from rpnkit.runtime.formats.sidecar import Package, Sidecar


def import_tensorrt(package: Package, purpose: str) -> Any:
    require(package, EXTRAS[package], purpose)
    try:
        return import_module(package)
    except (ImportError, OSError) as error:
        raise RequirementError(f"{purpose} needs {package}, which is installed but does not load: {error}") from error


def tensorrt_for(path: StrPath, sidecar: Sidecar) -> Any:
    """The TensorRT module, if it is the release that built the engine. No other can read it."""
    trt = import_tensorrt(sidecar.toolkit, f"Running {path}")
    if trt.__version__.split(".")[:3] != sidecar.tensorrt_version.split(".")[:3]:
        raise RequirementError(
            f"{path} was built with {TITLES[sidecar.toolkit]} {sidecar.tensorrt_version}, but {trt.__version__} is "
            "installed. Run `rpnkit build` on this machine, or install that version."
        )
    return trt


def deserialize(trt: Any, content: bytes, path: StrPath, sidecar: Sidecar, gpu: Gpu) -> tuple[Any, Any]:
    """The runtime, and the engine that it must outlive.

    Polygraphy's loader is not used, because it lets an engine file run host code that it carries.
    """
    if obstacle := tensorrt_obstacle(sidecar.toolkit, tensorrt_cuda_major(sidecar.toolkit), gpu):
        raise RequirementError(obstacle)
    trt.init_libnvinfer_plugins(_logger(trt), "")
    runtime = trt.Runtime(_logger(trt))
    engine = runtime.deserialize_cuda_engine(content)
    if engine is None:
        raise RequirementError(
            f"{TITLES[sidecar.toolkit]} cannot load {path} on this {gpu.name}; it was built for "
            f"{sidecar.gpu or 'RTX GPUs from Ampere on'}. Run `rpnkit build` on this machine."
        )
    if {*sidecar.model.input_names, *sidecar.model.output_names} - set(tensor_names(engine)):
        raise InputError(f"The inputs and outputs of {path} are not those that its metadata says. Build it again.")
    return runtime, engine


def tensor_names(engine: Any) -> list[str]:
    return [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]


@cache
def _logger(trt: Any) -> Any:
    """TensorRT goes on using the first logger that it is given, so that one is kept for good."""
    return trt.Logger(trt.Logger.WARNING)

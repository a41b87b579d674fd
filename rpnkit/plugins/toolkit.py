"""Which TensorRT this machine has, and what it can build."""

from dataclasses import dataclass
from importlib.util import find_spec

from rpnkit.errors import RequirementError, require
from rpnkit.runtime.backends.cuda import Gpu, find_gpu
from rpnkit.runtime.backends.engine_file import import_tensorrt
from rpnkit.runtime.backends.requirements import EXTRAS, TITLES, tensorrt_cuda_major, tensorrt_obstacle
from rpnkit.runtime.formats.sidecar import Package

# The newest PTX that a driver reads, by the CUDA release that it belongs to.
_PTX_VERSIONS = {
    11080: 78,
    12000: 80,
    12010: 81,
    12020: 82,
    12030: 83,
    12040: 84,
    12050: 85,
    12080: 87,
    12090: 88,
    13000: 90,
}


@dataclass(frozen=True)
class Toolkit:
    package: Package
    version: str
    gpu: Gpu | None
    cuda_major: int | None = None  # that it is built for, if pip installed it

    def __str__(self) -> str:
        return f"{TITLES[self.package]} {self.version}"

    @property
    def ptx_version(self) -> int | None:
        """The PTX for the plugins, which is no newer than the driver accepts: 80 is 8.0."""
        known = [ptx for cuda, ptx in _PTX_VERSIONS.items() if self.gpu and cuda <= self.gpu.cuda_version]
        return max(known, default=None)

    @property
    def times_kernels(self) -> bool:
        """Whether a timing cache is of any use. TensorRT-RTX chooses its kernels when the engine is loaded."""
        return self.package == "tensorrt"

    def refusal(self, lowering: str) -> str | None:
        """Why this machine cannot build `lowering`, or None if it can."""
        release = tuple(int(part) for part in self.version.split(".")[:2])
        if self.package == "tensorrt" and release < (10, 1):
            return f"{self} is too old. Install 10.1 or later."
        if self.package == "tensorrt" and self.gpu is None:
            return f"{self} builds only on a GPU, and there is none. TensorRT-RTX needs none: pip install '.[rtx]'"
        if self.gpu and (obstacle := tensorrt_obstacle(self.package, self.cuda_major, self.gpu)):
            return obstacle
        if lowering == "plain":
            return None
        if self.package == "tensorrt_rtx":
            return (
                f"{self} takes no plugins, which {lowering} needs. Use --lowering plain, "
                "or TensorRT on a GPU: pip install '.[tensorrt]'"
            )
        if release < (10, 9):
            return f"{lowering} needs TensorRT 10.9 or later, but this is {self.version}. Use --lowering plain."
        if find_spec("triton") is None:
            return (
                f"{lowering} needs triton to compile its plugins. Use --lowering plain, or: pip install '.[tensorrt]'"
            )
        if self.ptx_version is None:
            return f"{lowering} needs a driver for CUDA 11.8 or later. Use --lowering plain, or update the driver."
        return None


def find_toolkit(gpu_index: int | None = None) -> Toolkit:
    """TensorRT where there is a GPU for it, and otherwise TensorRT-RTX, which builds with none.

    A GPU that is asked for by its index must exist. By default, the first is taken if there is one.
    """
    installed = [package for package in EXTRAS if find_spec(package)]
    if not installed:
        raise RequirementError(
            "Building an engine needs TensorRT, which is not installed. In rpnkit's folder, run: "
            "pip install '.[tensorrt]', or for RTX cards and machines with no GPU: pip install '.[rtx]'"
        )
    for helper in ("polygraphy", "cuda"):
        require(helper, EXTRAS[installed[0]], "Building an engine")
    try:
        gpu = find_gpu(gpu_index or 0)
    except RequirementError:
        if gpu_index is not None:
            raise
        gpu = None
    package = installed[0] if gpu else installed[-1]
    version = import_tensorrt(package, "Building an engine").__version__
    return Toolkit(package, version, gpu, tensorrt_cuda_major(package))

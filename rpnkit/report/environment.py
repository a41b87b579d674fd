"""The machine and the packages that a report was made with. Nothing here names the host or the user."""

import platform
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import rpnkit
from rpnkit.runtime.backends.cuda import find_gpu
from rpnkit.runtime.cores import cores
from rpnkit.spec.record import Record

_PACKAGES = re.compile(
    r"(detectron2|numpy|onnx|onnxruntime(_gpu)?|onnxscript|polygraphy|tensorrt(_rtx)?|torch|torchvision|triton)"
)


class Environment(Record):
    cpu: str
    cores: int  # that this process may use
    gpu: str | None  # the one that a model ran on
    system: str
    python: str
    packages: dict[str, str]


def describe_environment(gpu: int | None) -> Environment:
    """This machine, with the GPU of that index. No package is imported to learn its version."""
    found = {d.name: d.version for d in distributions() if _PACKAGES.fullmatch((d.name or "").replace("-", "_"))}
    return Environment(
        cpu=_cpu_name(),
        cores=cores(),
        gpu=None if gpu is None else find_gpu(gpu).name,
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        packages={"rpnkit": rpnkit.__version__} | dict(sorted(found.items())),
    )


def _cpu_name() -> str:
    """`platform.processor` gives only the architecture, except on Windows."""
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    if sys.platform == "linux":  # Arm kernels give a part number and no name
        match = re.search(r"^(model name|CPU part)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        if match:
            return match[2] if match[1] == "model name" else f"Arm part {match[2]}"
    return platform.processor() or platform.machine()

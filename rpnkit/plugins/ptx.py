"""A launch as PTX that TensorRT can call. Needs Triton, but no GPU, no PyTorch and no TensorRT."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version

from rpnkit.errors import RequirementError
from rpnkit.kernels.launch import INTERPRETED, Launch, flatten

WARP_SIZE = 32
MAX_SHARED_BYTES = 48 << 10  # more needs a function attribute, which a plugin cannot set
_OLDEST_PTX = {90: 80, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}  # that has each GPU's target


@dataclass(frozen=True)
class Ptx:
    """A kernel whose parameters are the launch's inputs, its int32 scalars and its outputs, and nothing else."""

    name: str
    text: str
    threads: int
    shared_bytes: int


def compile_ptx(
    launch: Launch,
    types: Mapping[str, str],
    scalars: Iterable[Any],
    compute_capability: int,
    ptx_version: int | None = None,
) -> Ptx:
    """Compile for inputs of these element types. `ptx_version` is the newest that the driver reads: 80 for 8.0."""
    if INTERPRETED:
        raise RequirementError("Triton cannot compile the plugins while TRITON_INTERPRET is set. Unset it.")
    scalars = tuple(scalars)
    newest = ptx_get_version(get_ptxas(compute_capability).version)  # Triton assembles whatever it emits
    target = GPUTarget("cuda", compute_capability, WARP_SIZE)
    version = min(ptx_version or newest, newest)
    if version < _OLDEST_PTX.get(compute_capability, 0):  # LLVM would abort the process
        raise RequirementError(
            f"The plugins for sm_{compute_capability} cannot be written in PTX {version / 10}, the newest that both "
            "the driver and Triton know. Update the driver or Triton, or use --lowering plain."
        )
    kernel = launch.compile(types, scalars, target, version)
    if kernel.metadata.shared > MAX_SHARED_BYTES:
        raise _unusable(launch.name, f"takes {kernel.metadata.shared:,} bytes of shared memory")
    passed = len(launch.input_names) + len(flatten(scalars)) + len(launch.output_types)
    text = keep_parameters(kernel.asm["ptx"], kernel.name, passed)
    return Ptx(kernel.name, text, kernel.metadata.num_warps * WARP_SIZE, kernel.metadata.shared)


def keep_parameters(ptx: str, name: str, count: int) -> str:
    """Cut the scratch pointers that Triton appends to a kernel's first `count` parameters. They must be unused."""
    entry = re.search(rf"\.entry {name}\(([^)]*)\)", ptx)
    if entry is None or len(parameters := entry[1].split(",")) < count:
        raise _unusable(name, f"does not have its {count} parameters")
    ptx = ptx[: entry.start(1)] + ",".join(parameters[:count]).rstrip() + "\n" + ptx[entry.end(1) :]
    if any(re.search(rf"\b{parameter.split()[-1]}\b", ptx) for parameter in parameters[count:]):
        raise _unusable(name, "uses scratch memory, which TensorRT does not pass")
    return ptx


def _unusable(name: str, fault: str) -> RequirementError:
    return RequirementError(f"As this Triton compiles it, {name} {fault}. Use another Triton, or --lowering plain.")

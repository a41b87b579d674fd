"""What the compiled code shows with no GPU: registers, spills, programs, and how well the loads coalesce."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from rpnkit.kernels.launch import Geometry, Launch
from support.cases import SAMPLE, read_case
from support.gpu.compiled import CLASSES, assemble, base_chains, launches
from support.gpu.emulator import Emulator
from support.gpu.launching import plugin_ptx, through_ptx
from support.gpu.workload import BASE_SIZE, Check, Options, resized
from support.kernel_jobs import pooling, proposing, selecting


def checks(_options: Options) -> Iterator[Check]:
    """Each launch of Mask R-CNN's stages at 800x1344, batch 1, for sm_90."""
    jobs = {
        "proposals": proposing(resized(read_case(SAMPLE), BASE_SIZE)),
        "pooling": pooling("torchvision", 7, [64], rows=64, channels=32, image=BASE_SIZE),
        "detections": selecting([1000], rows=1000, num_classes=CLASSES),
    }
    for stage, job in jobs.items():
        through_ptx(device := Emulator(), job.function, job.spec, *job.inputs)
        for launch, types, _, geometry in launches(base_chains()[stage]):
            yield f"{stage}: {launch.name}", partial(_describe, launch, types, geometry, device)


def _describe(launch: Launch, types: dict[str, str], geometry: Geometry, device: Emulator) -> dict[str, Any]:
    """The emulator counts the sectors that a warp's load touches: 4 for consecutive floats, 32 for scattered ones."""
    ptx, counters = plugin_ptx(launch, types, geometry.scalars, device), device.counters[launch.name]
    resources = assemble(ptx, device.compute_capability)
    return {
        "passed": resources["spilled_bytes"] == 0,
        "programs": math.prod(geometry.grid),
        "threads": ptx.threads,
        **resources,
        "sectors_per_load": round(counters["sectors"] / counters["loads"], 1),
    }

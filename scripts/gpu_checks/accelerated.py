"""A whole Mask R-CNN through `rpnkit.accelerate`, beside torchvision. A dry run takes the CPU's backend."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import rpnkit
from scripts.gpu_checks import mask_rcnn
from support.gpu.workload import Check, Options, needs_torch_on_cuda


def checks(options: Options) -> Iterator[Check]:
    needs_torch_on_cuda(options)
    yield "Mask R-CNN", partial(_check, options)


def _check(options: Options) -> dict[str, Any]:
    return mask_rcnn.check_module(rpnkit.accelerate(mask_rcnn.torchvision_model(options)), options)

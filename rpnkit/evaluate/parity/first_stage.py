"""Running a source's networks up to its proposals, as they are and with rounding."""

from collections.abc import Callable, Mapping
from inspect import signature
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.tolerances import MAX_ROUGHNESS, Rounding
from rpnkit.frameworks.source import Source

_USUAL_ERROR = 1.5e-3  # of the RPN's deltas under `Rounded`, in the models on which the limits were measured
_PRODUCTS = (nn.functional.conv2d, nn.functional.conv_transpose2d, nn.functional.linear)
_DROPPED_BITS = 13  # float32 has 23 bits of mantissa; TF32 and float16 have 10


class Rounded(TorchFunctionMode):
    """Within this block, convolutions and linear layers round their inputs and weights as TF32 does."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PRODUCTS:
            args = (*map(_to_ten_bits, args[:2]), *args[2:])
        return function(*args, **(kwargs or {}))


def _to_ten_bits(values: Tensor) -> Tensor:
    if values.dtype != torch.float32:
        return values
    step = 1 << _DROPPED_BITS
    return ((values.detach().view(torch.int32) + step // 2) & -step).view(torch.float32)


def on_device_of(module: nn.Module, array: Array) -> Tensor:
    return torch.as_tensor(array, device=next((p.device for p in module.parameters()), None))


@torch.no_grad()
def run_to_proposals(source: Source, inputs: Mapping[str, Array]) -> dict[str, Any]:
    """The tensors by name that exist when the proposal step starts, from `images` and `image_sizes`.

    A user's own network has only those that it hands to its `Proposals`, where `images` may be None.
    """
    network = source.detector or source.exportable
    tensors: dict[str, Any] = {name: on_device_of(network, inputs[name]) for name in ("images", "image_sizes")}
    if source.detector is not None:
        for step in takewhile(lambda step: step.operation != "propose", source.spec.steps):
            tensors |= source.detector.run_step(step, tensors)
        return tensors
    proposals = next(part for part in network.modules() if hasattr(part, "proposal_spec"))
    handed: dict[str, Any] = {"images": None}

    def note(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        handed.update(signature(proposals.forward).bind(*arguments, **named).arguments)

    with proposals.register_forward_pre_hook(note, with_kwargs=True):
        network(tensors["images"], tensors["image_sizes"])
    return tensors | {name: value for name, value in handed.items() if value is not None or name == "images"}


def measure_rounding(source: Source, inputs: Mapping[str, Array]) -> Rounding:
    """How much these networks magnify rounding, from running them on `inputs` with and without it."""

    def deltas() -> Tensor:
        return torch.cat([level.flatten() for level in run_to_proposals(source, inputs)["deltas"]])

    exact = deltas()
    with Rounded():
        rounded = deltas()
    error = np.nan_to_num(float((rounded - exact).float().norm() / exact.float().norm()))
    is_exact = exact.device.type == "cpu" and exact.dtype == torch.float32  # on a GPU, PyTorch uses TF32 by default
    box_heads = 1 + len(source.spec.steps_of("refine_boxes"))  # each adds its own rounding to the last one's boxes
    roughness = round(min(max(float(error) / _USUAL_ERROR, 1) * box_heads, MAX_ROUGHNESS), 1)
    return Rounding(roughness=roughness, arithmetic="fp32" if is_exact else "tf32")

"""Running the chains on PyTorch tensors: on the current stream, with no host synchronisation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from rpnkit.errors import InputError, RequirementError
from rpnkit.kernels.detections import detection_chain
from rpnkit.kernels.launch import INTERPRETED, Launch, nested
from rpnkit.kernels.pooling import pooling_chain
from rpnkit.kernels.proposals import proposal_chain
from rpnkit.kernels.toolchain import current_target
from rpnkit.spec import DetectionSpec, ProposalSpec, RoiAlignSpec, check_head_shapes, check_padding, head_names, limits

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_MAX_PAIRS = 1 << 28  # of an image, so that offsets into its boxes fit int32


def propose(
    spec: ProposalSpec,
    objectness: Sequence[Tensor],
    deltas: Sequence[Tensor],
    image_sizes: Tensor,
    padded_size: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`reference.propose` on the GPU. The heads may be of any float type; the box arithmetic is float32."""
    import torch

    image_sizes = torch.as_tensor(image_sizes)
    check_head_shapes(spec, [t.shape for t in objectness], [t.shape for t in deltas], image_sizes.shape)
    if padded_size is None and spec.rules.strides_from_grid:
        # Reading sizes from the GPU waits for it, so that is done only for a grid that no usual padding gives.
        is_unusual = any(cells * spec.strides[0] % 32 for cells in objectness[0].shape[2:])
        if image_sizes.is_cpu or (is_unusual and not torch.cuda.is_current_stream_capturing()):
            check_padding(spec, [t.shape for t in objectness], image_sizes.tolist())
    device = objectness[0].device
    heads = [t.contiguous() for t in (*_one_type(objectness), *_one_type(deltas))]
    tensors = dict(zip(head_names(spec.levels), heads, strict=True), image_sizes=_integers(image_sizes, device))
    if padded_size is not None:
        tensors["images"] = torch.empty(1, device=device).expand(1, 1, *padded_size)  # only its shape is read
    run(proposal_chain(spec, padded_size is not None), tensors)
    return tensors["boxes"], tensors["scores"], tensors["counts"]


def select_detections(
    spec: DetectionSpec,
    proposals: Tensor,
    counts: Tensor,
    class_logits: Tensor,
    box_deltas: Tensor,
    image_sizes: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`reference.select_detections` on the GPU."""
    batch, rows = _check_boxes("proposals", proposals, counts)
    groups = 1 if spec.class_agnostic_boxes else spec.first_label + spec.num_classes
    _check_shape("class_logits", class_logits, batch, rows, spec.num_classes + 1)
    _check_shape("box_deltas", box_deltas, batch, rows, max(4 * groups, box_deltas.shape[-1]))
    _check_shape("image_sizes", image_sizes, batch, 2)
    if rows * spec.num_classes > _MAX_PAIRS:
        raise InputError(
            f"{rows:,} proposals of {spec.num_classes:,} classes are over {_MAX_PAIRS:,} pairs. Use fewer."
        )
    tensors = {
        "proposals": proposals.contiguous(),
        "proposal_counts": _integers(counts, proposals.device),
        "class_logits": class_logits.contiguous(),
        "box_deltas": box_deltas.contiguous(),
        "image_sizes": _integers(image_sizes, proposals.device),
    }
    run(detection_chain(spec), tensors)
    return tensors["boxes"], tensors["scores"], tensors["labels"], tensors["counts"]


def multi_level_roi_align(spec: RoiAlignSpec, features: Sequence[Tensor], boxes: Tensor, counts: Tensor) -> Tensor:
    """Pool `boxes` [N, R, 4] from `features`, [N, C, H, W] for each of `spec.strides`.

    With a sampling ratio of 0, a bin has at most twice as many samples along an axis as the map has pixels.

    Returns:
        [N * R, C, P, P] float32. Box r of image n is row n * R + r, which is zero from r = `counts[n]` on.
    """
    import torch

    batch, _ = _check_boxes("boxes", boxes, counts)
    if len(features) != len(spec.strides):
        raise InputError(f"The spec has {len(spec.strides)} levels, but there are {len(features)} feature maps.")
    for level, feature in enumerate(features):
        sides = (max(side, 1) for side in (*features[0].shape[1:2], *feature.shape[-2:]))
        _check_shape(f"features_{level}", feature, batch, *sides)
    channels_last = not features[0].is_contiguous() and features[0].stride(1) == 1
    layout = torch.channels_last if channels_last else torch.contiguous_format
    tensors = {f"features_{i}": t.contiguous(memory_format=layout) for i, t in enumerate(_one_type(features))}
    tensors |= {"boxes": boxes.contiguous(), "counts": _integers(counts, boxes.device)}
    run(pooling_chain(spec, channels_last), tensors)
    return tensors["pooled"]


def run(chain: Sequence[Launch], tensors: dict[str, Tensor]) -> None:
    """Launch each kernel in turn, and add its outputs to `tensors`."""
    import torch

    device = _device_of(tensors)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    # The interpreter computes in NumPy, which warns of the infinities and NaNs that the kernels expect.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device):
        for launch in chain:
            tensors |= _tables(launch, device)
            grid, scalars, output_shapes = launch.geometry(shapes)
            for (name, dtype), shape in zip(launch.output_types.items(), output_shapes, strict=True):
                tensors[name], shapes[name] = torch.empty(shape, dtype=getattr(torch, dtype), device=device), shape
            if INTERPRETED:
                kernel = launch.kernel
            else:
                types = tuple(tensors[name].dtype for name in launch.input_names)
                kernel = _compiled(launch, types, nested(lambda _: 0, scalars), device)
            kernel[grid](*launch.arguments(tensors, scalars))


@cache  # never evicted: Triton unloads a kernel that it drops, though a captured CUDA graph may hold it
def _compiled(launch: Launch, types: tuple[torch.dtype, ...], scalars: tuple[Any, ...], device: torch.device) -> Any:
    """The same code as the plugins hold. Triton's own dispatch would compile again for some image sizes."""
    names = {name: str(dtype).removeprefix("torch.") for name, dtype in zip(launch.input_names, types, strict=True)}
    return launch.compile(names, scalars, current_target())


@cache  # never evicted: a captured CUDA graph keeps only the address
def _table(values: bytes, device: torch.device) -> Tensor:
    import torch

    return torch.frombuffer(bytearray(values), dtype=torch.float32).to(device)


def _tables(launch: Launch, device: torch.device) -> dict[str, Tensor]:
    return {name: _table(values.tobytes(), device) for name, values in launch.tables.items()}


def _device_of(tensors: dict[str, Tensor]) -> torch.device:
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items())
    for name, other in others:
        if other != device:
            raise InputError(f"{first} is on {device}, but {name} is on {other}. Put them on one device.")
    if device.type != "cuda" and not INTERPRETED:
        raise RequirementError(
            f"The kernels need CUDA tensors, but {first} is on {device}. Move the inputs to the GPU, use "
            "rpnkit.reference, or set TRITON_INTERPRET=1 before Triton is imported."
        )
    return device


def _one_type(levels: Sequence[Tensor]) -> Sequence[Tensor]:
    return levels if len({t.dtype for t in levels}) == 1 else [t.float() for t in levels]


def _integers(values: Tensor, device: torch.device) -> Tensor:
    return values.int().to(device, non_blocking=device.type == "cuda").contiguous()


def _check_boxes(name: str, boxes: Tensor, counts: Tensor) -> tuple[int, int]:
    if boxes.ndim != 3 or boxes.shape[2] != 4 or 0 in boxes.shape:
        raise InputError(f"{name} has shape {list(boxes.shape)}, but must be [N, R, 4], with N and R at least 1.")
    if len(boxes) > limits.MAX_BATCH:
        raise InputError(f"The batch has {len(boxes)} images, but must have 1 to {limits.MAX_BATCH}.")
    _check_shape("counts", counts, boxes.shape[0])
    return boxes.shape[0], boxes.shape[1]


def _check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise InputError(f"{name} has shape {list(tensor.shape)}, but must be {list(shape)}.")

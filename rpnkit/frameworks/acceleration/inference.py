"""What `accelerate` runs between a framework's own pre-processing and its own output format."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rpnkit.errors import InputError
from rpnkit.reference import Detector, tuned
from rpnkit.reference import masks as plain_masks
from rpnkit.reference.masks import PasteRule
from rpnkit.reference.operations import Entry
from rpnkit.spec import Backend

Found = dict[str, Tensor]  # one image's real rows of each output, by name. Boxes are in the network's pixels


def backend_for(device: torch.device) -> Backend[Entry]:
    if device.type == "cpu":
        return tuned.tuned_backend()
    if device.type != "cuda":
        raise InputError(f"An accelerated model runs on the CPU or CUDA, not on {device.type}. Move it to either.")
    from rpnkit.frameworks.acceleration.kernel_backend import KERNELS  # needs triton

    return KERNELS


def find(detector: Detector, images: Tensor, image_sizes: Sequence[Sequence[int]]) -> list[Found]:
    """Run `detector` with the fastest backend for the device. The host waits for it once, for the counts."""
    backend = backend_for(images.device)
    sizes = torch.tensor(image_sizes, dtype=torch.int32).to(images.device, non_blocking=True)
    tensors = {"images": images, "image_sizes": sizes}
    counts: list[int] = []
    for step in detector.spec.steps:
        outputs = detector.run_step(step, tensors, backend)
        if step.operation == "roi_align":  # it gives float32, and the model may have been cast to half precision
            outputs = {name: pooled.to(images.dtype) for name, pooled in outputs.items()}
        if "counts" in outputs:  # the steps that follow need not work on rows that are padding in every image
            counts = outputs["counts"].tolist()
            rows = max(*counts, 1)
            outputs |= {name: outputs[name][:, :rows].contiguous() for name in ("boxes", "scores", "labels")}
        tensors |= outputs
    tensors["labels"] = tensors["labels"].long()
    names = [name for name in detector.spec.output_names if name != "counts"]
    return [{name: tensors[name][image, :count] for name in names} for image, count in enumerate(counts)]


def scale_boxes(boxes: Tensor, along_y: float, along_x: float) -> Tensor:
    """By Python numbers, which need no copy to the device."""
    x, y = boxes.unflatten(1, (2, 2)).unbind(2)
    return torch.stack([x * along_x, y * along_y], 2).flatten(1)


def paste_masks(
    rule: PasteRule, masks: Tensor, boxes: Tensor, size: tuple[int, int], threshold: float | None = None
) -> Tensor:
    """As `reference.masks.paste_masks`, which suits a GPU as it is: two batched products and no wait."""
    with torch.autocast(masks.device.type, enabled=False):
        paste = tuned.paste_masks if masks.is_cpu else plain_masks.paste_masks
        return paste(rule, masks, boxes, size, threshold)

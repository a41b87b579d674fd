"""What a torchvision model's transform does to a photo. People who prepare their own photos switch its steps off."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from rpnkit.frameworks.live.customised import OperationLog, is_overridden
from rpnkit.frameworks.live.refusals import refuse
from rpnkit.spec import PreprocessSpec, limits

STEPS = ("forward", "normalize", "resize", "batch_images", "postprocess")
_SIZES = ((20, 30), (480, 640), (1500, 700), (9_000, 16_000))  # tried on tensors that have a shape and no data


def steps_switched_off(transform: Any, has_masks: bool) -> frozenset[str]:
    """Those of `STEPS` that the user has replaced with code that changes no pixel and no box."""
    if isinstance(transform, GeneralizedRCNNTransform) and not _replaces(transform, "forward"):
        steps = {"normalize": transform.normalize, "resize": lambda image: transform.resize(image, None)[0]}
        return frozenset(name for name, step in steps.items() if _replaces(transform, name) and _changes_nothing(step))

    def whole(image: Tensor) -> Tensor:
        batch, _ = transform([image], None)
        height, width = batch.image_sizes[0]
        return batch.tensors[0, :, :height, :width]

    if not _changes_nothing(whole):
        return frozenset()
    return frozenset(STEPS if not has_masks and _postprocess_is_idle(transform) else STEPS[:-1])


def read_preprocess(transform: Any, switched_off: frozenset[str]) -> PreprocessSpec:
    recipe: dict[str, Any] = {"resize": "float-bilinear", "pixel_scale": 1 / 255}
    if "resize" in switched_off:
        recipe |= {"min_size": 0, "max_size": limits.MAX_SIDE}
    else:
        _require_stock_sizes(transform)
        fixed_size = transform.fixed_size and transform.fixed_size[::-1]  # torchvision's is (width, height)
        recipe |= {"min_size": transform.min_size[-1], "max_size": transform.max_size, "fixed_size": fixed_size}
    if "normalize" in switched_off:
        recipe |= {"mean": (0,), "std": (1,)}
    else:
        for name, values in (("mean", transform.image_mean), ("std", transform.image_std)):
            recipe[name] = [float(value) for value in values]
    if "batch_images" in switched_off:
        recipe["size_divisible"] = transform([torch.zeros(3, 1, 1)], None)[0].tensors.shape[-1]
    else:
        recipe["size_divisible"] = transform.size_divisible
    return PreprocessSpec.from_dict(recipe)


def _replaces(transform: GeneralizedRCNNTransform, step: str) -> bool:
    return is_overridden(transform, GeneralizedRCNNTransform, step)


def _shapes_only() -> list[Tensor]:
    return [torch.empty(3, *size, device="meta") for size in _SIZES]


def _changes_nothing(step: Callable[[Tensor], Tensor]) -> bool:
    ramp = torch.linspace(0, 1, 3 * 37 * 53).reshape(3, 37, 53)
    try:
        keeps_sizes = all(step(image).shape == image.shape for image in _shapes_only())
        return keeps_sizes and torch.equal(step(ramp.clone()), ramp)
    except Exception:  # it is the user's code, and then not a plain pass-through
        return False


def _postprocess_is_idle(transform: Any) -> bool:
    results = [{"boxes": torch.ones(1, 4), "labels": torch.ones(1), "scores": torch.ones(1)}]
    with OperationLog() as log:
        returned = transform.postprocess(results, [(8, 8)], [(8, 8)])
    return returned is results and not log.counts


def _require_stock_sizes(transform: GeneralizedRCNNTransform) -> None:
    """A rule of its own for large or small photos would not show in a call on one made-up photo."""
    if not _replaces(transform, "resize"):
        return
    for image in _shapes_only():
        try:
            same = transform.resize(image, None)[0].shape == GeneralizedRCNNTransform.resize(transform, image)[0].shape
        except Exception:  # it is the user's code, and reads the pixels
            same = False
        if not same:
            refuse(
                f"transform ({type(transform).__name__}), which overrides resize",
                "It must resize as torchvision does, or not at all.",
            )

"""How detectron2 prepares a photo: it is resized outside the model, and normalised and padded inside."""

from collections.abc import Mapping
from typing import Any

from detectron2.modeling import Backbone
from torch import nn

from rpnkit.frameworks.live.refusals import refuse, shortest_decimals
from rpnkit.spec import PreprocessSpec

KEYS = MIN_SIZE, MAX_SIZE, FORMAT = ("INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST", "INPUT.FORMAT")
FIXED_SIZE = "fixed_size"  # only a LazyConfig gives one

_ORDERS = {"BGR": "BGR", "RGB": "RGB", "RGBA": "RGB", "L": "RGB"}
_WHITE = 255


def default_inputs(model: nn.Module) -> dict[str, Any]:
    """detectron2's defaults, for what neither a config nor `--set` states."""
    square = _padding(model).get("square_size")
    return {MIN_SIZE: square or 800, MAX_SIZE: square or 1333, FORMAT: getattr(model, "input_format", None) or "BGR"}


def recipe_of(model: Any, inputs: Mapping[str, Any]) -> PreprocessSpec:
    if inputs[FORMAT] not in list(_ORDERS):
        refuse(f"{FORMAT} {inputs[FORMAT]!r:.60}", f"It reads photos as {', '.join(_ORDERS)}.")
    mean, std, padding = shortest_decimals(model.pixel_mean), shortest_decimals(model.pixel_std), _padding(model)
    recipe = PreprocessSpec.from_dict(
        {
            "resize": "pillow-bilinear",
            "min_size": inputs[MIN_SIZE],
            "max_size": inputs[MAX_SIZE],
            "fixed_size": inputs.get(FIXED_SIZE),
            "channels": len(mean) if len(mean) > 1 else _input_channels(model.backbone),
            "channel_order": _ORDERS[inputs[FORMAT]],
            "pixel_scale": 1.0,
            "raw_values": max(*mean, *std) > _WHITE,
            "mean": mean,
            "std": std,
            "size_divisible": max(padding.get("size_divisibility", model.backbone.size_divisibility), 1),
        }
    )
    if inputs[FORMAT] == "L" and recipe.channels > 1:  # detectron2 would repeat the grey, where we would give colours
        refuse(
            f"{FORMAT} 'L' for a model of {recipe.channels} channels",
            f"If your photos are grey already, --set {FORMAT}=BGR gives the same pixels.",
        )
    is_bounded, side = recipe.min_size or recipe.fixed_size, padding.get("square_size")
    if side and not (is_bounded and recipe.max_size <= side):
        refuse(
            f"a backbone that takes only {side}x{side}, on photos that may be larger, which detectron2 crops",
            f"Keep them within that: --set {MIN_SIZE}={side} --set {MAX_SIZE}={side}.",
        )
    if not side and is_bounded and recipe.max_size <= recipe.size_divisible:  # the other way to one padded size
        side = recipe.size_divisible
    return recipe.replace(pad_size=(side, side)) if side else recipe


def _padding(model: Any) -> Mapping[str, int]:
    """Release 0.6 never asks a backbone for its constraints."""
    return model.backbone.padding_constraints if hasattr(Backbone, "padding_constraints") else {}


def _input_channels(backbone: nn.Module) -> int:
    """The convolution that sees the photo is the narrowest, though not always the first that is listed."""
    return min((part.in_channels for part in backbone.modules() if isinstance(part, nn.Conv2d)), default=3)

"""The size that a photo is resized to: `runtime.preprocessing.resized_size`, to the last pixel, in int64."""

from collections.abc import Callable
from functools import partial

from rpnkit.export.end_to_end import float64
from rpnkit.export.end_to_end.tensors import Tensor
from rpnkit.spec import PreprocessSpec, limits
from rpnkit.spec.preprocess import SizeRule

Size = tuple[Tensor, Tensor]  # height, width


def resized_size(recipe: PreprocessSpec, height: Tensor, width: Tensor) -> Size:
    constant = height.builder.tensor
    if recipe.fixed_size:
        return constant(recipe.fixed_size[0]), constant(recipe.fixed_size[1])
    if recipe.min_size == 0:
        return height, width
    # No side may be this long, so a larger max_size changes nothing.
    min_size, max_size = constant(recipe.min_size), constant(min(recipe.max_size, 2 * limits.MAX_SIDE))
    short, long = _RULES[recipe.sizing](height.at_most(width), height.at_least(width), min_size, max_size)
    short, long = short.at_least(1), long.at_least(1)
    is_landscape = height < width
    return is_landscape.choose(short, long), is_landscape.choose(long, short)


def _one_scale(short: Tensor, long: Tensor, min_size: Tensor, max_size: Tensor, *, halves: int) -> Size:
    """int(side * scale + halves / 2), for scale = min(min_size / short, max_size / long)."""
    is_capped = max_size * short < min_size * long
    target, source = is_capped.choose(max_size, min_size), is_capped.choose(long, short)
    scale = float64.divide(float64.significand(target), float64.significand(source))

    def scaled(side: Tensor) -> Tensor:
        return _floor(side * target * 2 + source * halves, source * 2, float64.multiply(scale, side))

    return scaled(short), scaled(long)


def _detectron2(short: Tensor, long: Tensor, min_size: Tensor, max_size: Tensor) -> Size:
    """int(side + 0.5), after scaling the shorter side to min_size and then the longer down to max_size."""
    scale = float64.divide(float64.significand(min_size), float64.significand(short))
    scaled_long = float64.multiply(scale, long)
    shrunk_short = float64.multiply(float64.divide(float64.significand(max_size), scaled_long), min_size)
    is_capped = max_size * short < min_size * long
    return (
        is_capped.choose(_floor(max_size * short * 2 + long, long * 2, shrunk_short), min_size),
        is_capped.choose(max_size, _floor(min_size * long * 2 + short, short * 2, scaled_long)),
    )


def _maskrcnn_benchmark(short: Tensor, long: Tensor, min_size: Tensor, max_size: Tensor) -> Size:
    """The shorter side is rounded, from halfway to the even one, and the longer follows it."""
    numerator, denominator = max_size * short * 2 + long, long * 2
    rounded_up = numerator // denominator
    capped = rounded_up - (numerator % denominator < 1).choose(rounded_up % 2, 0)
    new_short = (max_size * short < min_size * long).choose(capped, min_size).at_least(1)
    return new_short, new_short * long // short


_RULES: dict[SizeRule, Callable[[Tensor, Tensor, Tensor, Tensor], Size]] = {
    "torchvision": partial(_one_scale, halves=0),
    "mmdetection": partial(_one_scale, halves=1),
    "detectron2": _detectron2,
    "maskrcnn-benchmark": _maskrcnn_benchmark,
}


def _floor(numerator: Tensor, denominator: Tensor, computed: Tensor) -> Tensor:
    """The fraction's whole part; one less if it has no other part, and the framework's `computed` side fell short."""
    is_whole = numerator % denominator < 1
    return numerator // denominator - (is_whole & float64.falls_short(computed)).choose(1, 0)

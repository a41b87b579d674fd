"""Which numbers a torchvision model is given for a photo. That is decided outside it, so the model cannot say."""

from typing import Any

from rpnkit.errors import InputError, unknown_name
from rpnkit.frameworks.source import Source
from rpnkit.runtime.preprocessing import recipe_of
from rpnkit.spec import PreprocessSpec

PIXEL_RANGE = "pixel_range"

_DOCUMENTED = "1"  # torchvision asks for pixels from 0 to 1
_RECIPES = {_DOCUMENTED: {}, "255": {"pixel_scale": 1}, "raw": {"pixel_scale": 1, "raw_values": True}}
_LARGEST_UNIT_STATISTIC = 10  # no mean or deviation of pixels from 0 to 1 comes near it
_LARGEST_BYTE_STATISTIC = 256


def with_pixel_range(source: Source, stated: Any) -> Source:
    """`source` for the range that `--set` states. Failing that, any but the documented one is listed as assumed."""
    recipe = recipe_of(source.spec)
    chosen = _range_of_statistics(recipe) if stated is None else str(stated)
    if chosen not in _RECIPES:
        raise InputError(unknown_name(PIXEL_RANGE, f"{chosen:.60}", _RECIPES))
    if chosen == _DOCUMENTED:
        return source
    assumed = {PIXEL_RANGE: chosen} if stated is None else {}
    return source.describe(preprocess=recipe.replace(**_RECIPES[chosen]), assumed=assumed)


def _range_of_statistics(recipe: PreprocessSpec) -> str:
    """The range that the mean and std of every channel fit."""
    sizes = [max(abs(mean), std) for mean, std in zip(recipe.mean, recipe.std, strict=True)]
    if max(sizes) <= _LARGEST_UNIT_STATISTIC:
        return _DOCUMENTED
    if min(sizes) <= _LARGEST_UNIT_STATISTIC:
        raise InputError(
            f"image_mean {list(recipe.mean)} and image_std {list(recipe.std)} fit no one range of pixels. Say what "
            f"white was in training, with --set {PIXEL_RANGE}=1 or =255, or give =raw for values as they are stored."
        )
    return "raw" if max(sizes) > _LARGEST_BYTE_STATISTIC else "255"

"""From photos to a network's inputs, as the model's own framework resizes, normalises and pads them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.runtime.pixels import Pixels, checked_photo
from rpnkit.runtime.served import ServedSpec
from rpnkit.spec import ModelSpec, PreprocessSpec, limits
from rpnkit.spec.preprocess import SizeRule

Size = tuple[int, int]  # height, width


@dataclass(frozen=True, eq=False)
class Batch:
    """The inputs for photos that go through the model together."""

    inputs: dict[str, NDArray[Any]]  # `images` and `image_sizes`, or an end-to-end model's `photos`
    positions: tuple[int, ...]  # of each row's photo, in the list that was given
    photo_sizes: tuple[Size, ...]  # before resizing


def preprocess(spec: ModelSpec, photos: Sequence[Pixels], batch_size: int | None = None) -> list[Batch]:
    """Batch photos [H, W, C], at most `batch_size` together, and no more than the spec's server takes.

    Extra padding changes a network's output, so a photo only joins photos that pad to the same shape. For an
    end-to-end model, which resizes them itself, it only joins photos of its own size.
    """
    return list(iter_batches(spec, photos, batch_size))


def iter_batches(spec: ModelSpec, photos: Sequence[Pixels], batch_size: int | None) -> Iterator[Batch]:
    """The batches of `preprocess`, each made only when it is asked for."""
    recipe = recipe_of(spec)
    batch_size = _batch_size(spec, batch_size)
    photos = [_checked(spec, photo, position) for position, photo in enumerate(photos)]
    groups = defaultdict(list)
    for position, photo in enumerate(photos):
        padded = network_size(spec, photo.shape[:2])
        groups[photo.shape if spec.end_to_end else padded].append(position)
    for group in groups.values():
        for start in range(0, len(group), batch_size):
            positions = tuple(group[start : start + batch_size])
            members = [photos[position] for position in positions]
            inputs = {"photos": np.stack(members)} if spec.end_to_end else _network_inputs(recipe, members)
            yield Batch(inputs, positions, tuple(photo.shape[:2] for photo in members))


def _batch_size(spec: ModelSpec, wanted: int | None) -> int:
    largest = min(spec.max_batch, limits.MAX_BATCH) if isinstance(spec, ServedSpec) else limits.MAX_BATCH
    if wanted is None:
        return largest
    check_batch_size(wanted)
    if wanted > largest:
        raise InputError(
            f"The batch size is {wanted}, but the server takes at most {largest}. "
            f"Lower it, or package the model with --max-batch {wanted}."
        )
    return wanted


def _network_inputs(recipe: PreprocessSpec, photos: Sequence[Pixels]) -> dict[str, NDArray[Any]]:
    sizes = [resized_size(recipe, photo.shape[:2]) for photo in photos]
    images = np.empty((len(photos), recipe.channels, *padded_size(recipe, sizes[0])), np.float32)
    for image, photo, size in zip(images, photos, sizes, strict=True):
        _fill(image, recipe, photo, size)
    return {"images": images, "image_sizes": np.array([canvas_size(recipe, size) for size in sizes], np.int32)}


def recipe_of(spec: ModelSpec) -> PreprocessSpec:
    """The model's recipe, or an error that says why it takes no photos."""
    if spec.kind == "postprocessor":
        raise InputError(
            "This model is a post-processor: it takes RPN head outputs, not photos. "
            "Pass those to `infer`, or export the whole detector."
        )
    if spec.preprocess is None:
        raise InputError(
            "This model was exported with no pre-processing recipe, so it takes no photos. "
            "Export it with to_onnx(..., preprocess=PreprocessSpec(...)), or pass your own tensors to `infer`."
        )
    return spec.preprocess


def resized_size(recipe: PreprocessSpec, photo_size: Sequence[int]) -> Size:
    """The photo's size after resizing. The order of the float64 operations decides the last pixel."""
    height, width = photo_size
    if recipe.fixed_size:
        return recipe.fixed_size
    if recipe.min_size == 0:
        return height, width
    short, long = _SIZE_RULES[recipe.sizing](min(height, width), max(height, width), recipe.min_size, recipe.max_size)
    short, long = max(short, 1), max(long, 1)
    return (short, long) if height < width else (long, short)


def _torchvision_sides(short: int, long: int, min_size: int, max_size: int) -> Size:
    scale = min(min_size / short, max_size / long)
    return int(short * scale), int(long * scale)


def _mmdetection_sides(short: int, long: int, min_size: int, max_size: int) -> Size:
    scale = min(min_size / short, max_size / long)
    return int(short * scale + 0.5), int(long * scale + 0.5)


def _detectron2_sides(short: int, long: int, min_size: int, max_size: int) -> Size:
    scaled_long = min_size / short * long
    shrink = min(max_size / max(min_size, scaled_long), 1.0)
    return int(min_size * shrink + 0.5), int(scaled_long * shrink + 0.5)


def _maskrcnn_benchmark_sides(short: int, long: int, min_size: int, max_size: int) -> Size:
    """The longer side follows the shorter one after that is rounded, so it may pass `max_size`."""
    new_short = round(max_size * short / long) if long / short * min_size > max_size else min_size
    return new_short, max(new_short, 1) * long // short


_SIZE_RULES: dict[SizeRule, Callable[[int, int, int, int], Size]] = {
    "torchvision": _torchvision_sides,
    "mmdetection": _mmdetection_sides,
    "detectron2": _detectron2_sides,
    "maskrcnn-benchmark": _maskrcnn_benchmark_sides,
}
# That rule lengthens a photo of proportions 1:n by up to n / 2 pixels.
_PAST_MAX_SIZE: dict[SizeRule, int] = {"maskrcnn-benchmark": 10}


def longest_side(recipe: PreprocessSpec) -> int:
    """The most that `max_size` lets a side be resized to, for photos of proportions up to 1:20."""
    return recipe.max_size + _PAST_MAX_SIZE.get(recipe.sizing, 0)


def canvas_size(recipe: PreprocessSpec, size: Size) -> Size:
    """The `image_sizes` of a resized photo: how far its boxes may reach."""
    return _grown(size, recipe.canvas.size, recipe.canvas.divisor) if recipe.canvas else size


def padded_size(recipe: PreprocessSpec, size: Size) -> Size:
    """The shape that the network sees for a resized photo."""
    padded = _grown(canvas_size(recipe, size), recipe.pad_size or (1, 1), recipe.size_divisible)
    check_image_size("After resizing, the photo", *padded)
    return padded


def _grown(size: Size, least: Size, multiple: int) -> Size:
    height, width = (side + -side % multiple for side in map(max, size, least))
    return height, width


def network_size(spec: ModelSpec, photo_size: Sequence[int]) -> Size:
    """The padded shape that the network sees for a photo, or an error if the model is not right for that shape."""
    recipe = recipe_of(spec)
    padded = padded_size(recipe, resized_size(recipe, photo_size))
    if spec.valid_sizes:
        try:
            spec.valid_sizes.check(*padded)
        except InputError as error:
            raise InputError(f"A photo of {photo_size[0]}x{photo_size[1]} does not suit this model. {error}") from error
    return padded


def check_batch_size(batch_size: int) -> None:
    if not 1 <= batch_size <= limits.MAX_BATCH:
        raise InputError(f"The batch size is {batch_size}, but must be 1 to {limits.MAX_BATCH}.")


def check_image_size(subject: str, height: int, width: int) -> None:
    """Raise if an image is empty or past the stated limits."""
    if min(height, width) < 1 or max(height, width) > limits.MAX_SIDE or height * width > limits.MAX_PIXELS:
        raise InputError(
            f"{subject} is {height}x{width} (height x width). Each side must be 1 to {limits.MAX_SIDE:,} pixels, "
            f"and the whole at most {limits.MAX_PIXELS:,}."
        )


def _checked(spec: ModelSpec, photo: Pixels, position: int) -> Pixels:
    subject = f"Photo {position}"
    if spec.end_to_end and (dtype := np.asarray(photo).dtype) != np.uint8:
        raise InputError(
            f"{subject} is {dtype}, but an end-to-end model takes uint8. Convert it, or export without --end-to-end."
        )
    photo = checked_photo(recipe_of(spec), photo, subject)
    check_image_size(subject, *photo.shape[:2])
    return photo


def _fill(image: NDArray[np.float32], recipe: PreprocessSpec, photo: Pixels, size: Size) -> None:
    """Write all of `image` [C, H, W]: the resized photo, the rest of its canvas, and the padding."""
    from rpnkit.runtime.resizing import resize_into

    (height, width), (bottom, right) = size, canvas_size(recipe, size)
    resize_into(image[:, :height, :width], recipe, photo)
    if recipe.canvas:
        colour = (np.multiply(recipe.canvas.colour, recipe.pixel_scale) - recipe.mean) / recipe.std
        image[:, height:bottom, :right] = image[:, :height, width:right] = colour[:, None, None]
    image[:, bottom:] = image[:, :bottom, right:] = recipe.pad_value

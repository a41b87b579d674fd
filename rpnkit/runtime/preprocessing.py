"""From RGB photos to a network's inputs, as the model's own framework resizes, normalises and pads them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rpnkit.errors import InputError
from rpnkit.runtime.served import ServedSpec
from rpnkit.spec import ModelSpec, PreprocessSpec, limits

Size = tuple[int, int]  # height, width
Pixels = NDArray[np.uint8]  # [H, W, 3], RGB


@dataclass(frozen=True, eq=False)
class Batch:
    """The inputs for photos that go through the model together."""

    inputs: dict[str, NDArray[Any]]  # `images` and `image_sizes`, or an end-to-end model's `photos`
    positions: tuple[int, ...]  # of each row's photo, in the list that was given
    photo_sizes: tuple[Size, ...]  # before resizing


def preprocess(spec: ModelSpec, photos: Sequence[Pixels], batch_size: int | None = None) -> list[Batch]:
    """Batch RGB uint8 photos [H, W, 3], at most `batch_size` together, and no more than the spec's server takes.

    Extra padding changes a network's output, so a photo only joins photos that pad to the same shape. For an
    end-to-end model, which resizes them itself, it only joins photos of its own size.
    """
    return list(iter_batches(spec, photos, batch_size))


def iter_batches(spec: ModelSpec, photos: Sequence[Pixels], batch_size: int | None) -> Iterator[Batch]:
    """The batches of `preprocess`, each made only when it is asked for."""
    recipe = recipe_of(spec)
    batch_size = _batch_size(spec, batch_size)
    photos = [_checked(photo, position) for position, photo in enumerate(photos)]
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
    images = np.empty((len(photos), 3, *padded_size(recipe, sizes[0])), np.float32)
    for image, photo, size in zip(images, photos, sizes, strict=True):
        _fill(image, recipe, photo, size)
    return {"images": images, "image_sizes": np.array(sizes, np.int32)}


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
    scale = recipe.min_size / min(height, width)
    if recipe.resize == "float-bilinear":
        scale = min(scale, recipe.max_size / max(height, width))
        return max(int(height * scale), 1), max(int(width * scale), 1)
    sides = (recipe.min_size, scale * width) if height < width else (scale * height, recipe.min_size)
    shrink = min(recipe.max_size / max(sides), 1.0)
    return max(int(sides[0] * shrink + 0.5), 1), max(int(sides[1] * shrink + 0.5), 1)


def padded_size(recipe: PreprocessSpec, size: Size) -> Size:
    """The shape that the network sees for a resized photo."""
    height, width = (side + -side % recipe.size_divisible for side in size)
    check_image_size("After resizing, the photo", height, width)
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


def _checked(photo: Pixels, position: int) -> Pixels:
    photo = np.asarray(photo)
    if photo.dtype != np.uint8 or photo.ndim != 3 or photo.shape[2] != 3:
        raise InputError(
            f"Photo {position} is {photo.dtype} {list(photo.shape)}, but must be RGB uint8 [H, W, 3]. "
            "Pass a list of such arrays; rpnkit.runtime.photos.read_photo reads one from a file."
        )
    check_image_size(f"Photo {position}", *photo.shape[:2])
    return photo


def _fill(image: NDArray[np.float32], recipe: PreprocessSpec, photo: Pixels, size: Size) -> None:
    """Write all of `image` [3, H, W]. Plane by plane, in place, is twice as fast as resizing interleaved floats."""
    import cv2  # here, so that loading a post-processor does not pay for it

    height, width = size
    if recipe.resize == "pillow-bilinear" and photo.shape[:2] != size:
        from PIL import Image

        photo = np.asarray(Image.fromarray(photo).resize((width, height), Image.Resampling.BILINEAR))
    # Fresh memory costs more than the arithmetic, so the planes share one allocation, and their floats another.
    planes = np.empty((3, *photo.shape[:2]), np.uint8)
    cv2.split(photo, list(planes)[:: -1 if recipe.channel_order == "BGR" else 1])
    unresized = None if photo.shape[:2] == size else np.empty(photo.shape[:2], np.float32)
    for target, plane, mean, std in zip(image[:, :height, :width], planes, recipe.mean, recipe.std, strict=True):
        gain, bias = recipe.pixel_scale / std, -mean / std
        cv2.addWeighted(plane, gain, plane, 0, bias, dst=target if unresized is None else unresized, dtype=cv2.CV_32F)
        if unresized is not None:
            _interpolate(unresized, target)
    image[:, height:] = 0
    image[:, :height, width:] = 0


def _interpolate(plane: NDArray[Any], target: NDArray[np.float32]) -> None:
    """Resize bilinearly at the very coordinates that torch reads, which come from a step rounded to float32.

    Exact ones would be up to a twentieth of a grey level away, and that is enough to change a detection.
    """
    import cv2

    fy, fx = (1 / float(np.float32(old / new)) for old, new in zip(plane.shape, target.shape, strict=True))
    used_ipp = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(False)  # for this thread only; Intel's routine works out its own coordinates
    try:
        cv2.resize(plane, (0, 0), target, fx, fy)
    finally:
        cv2.ipp.setUseIPP(used_ipp)

"""The range of input shapes that an engine is built for."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from rpnkit.errors import InputError, unknown_name
from rpnkit.runtime.formats.sidecar import ShapeRange, format_shape
from rpnkit.runtime.preprocessing import Size, check_image_size, longest_side, padded_size, resized_size
from rpnkit.spec import ModelSpec, PreprocessSpec, check_head_shapes, limits
from rpnkit.spec.sizes import ValidSizes

Shape = tuple[int, ...]
Profile = dict[str, ShapeRange]
_Bounds = tuple[Shape, Shape, Shape]  # min, opt, max

DEFAULT_MAX_BATCH = 4
_USUAL_IMAGES = ((32, 32), (800, 1344), (1344, 1344))  # what the frameworks' 800 by 1333 pads to, either way up
_USUAL_PHOTO = (480, 640)
_LARGEST_DEFAULT_SIDE = 4096
_SIDE = r"[0-9]{1,9}"
_SHAPE = re.compile(
    rf"""(?P<quote>['"]?)(?P<name>\w+)(?P=quote):\s*"""
    rf"(?P<sides>{_SIDE}(?:[xX]{_SIDE})*|\[\s*{_SIDE}(?:\s*,\s*{_SIDE})*\s*\])(?:[,\s]+|$)"
)


def make_profile(
    spec: ModelSpec, shapes: Sequence[str] = (), image_size: str | Size | None = None, max_batch: int | None = None
) -> Profile:
    """The range of every input. With no options, it covers all the shapes that the model's photos can pad to."""
    if shapes and image_size:
        raise InputError("--shape and --image-size both set the input's size. Give only one.")
    if max_batch is not None and not 1 <= max_batch <= limits.MAX_BATCH:
        raise InputError(f"--max-batch is {max_batch}, but must be 1 to {limits.MAX_BATCH}.")
    given = _given_bounds(spec, parse_shapes(shapes))
    size = parse_size(image_size) if image_size else None
    batch = _batch_bounds(given, max_batch)
    channels = spec.preprocess.channels if spec.preprocess else 3
    if spec.kind == "postprocessor":
        inner = _head_bounds(spec, given, size)
    elif spec.end_to_end:
        inner = {"photos": [(*_photo_size(spec, given, size), channels)] * 3}
    else:
        inner = {"images": [(channels, *sides) for sides in _image_bounds(spec, given, size)]}
    inner["image_sizes"] = [(2,)] * 3
    bounds = {name: [(n, *rest) for n, rest in zip(batch, inner[name], strict=True)] for name in spec.input_names}
    for name, found in given.items():
        for shape, expected in zip(found, bounds[name], strict=True):
            if shape[1:] != expected[1:]:
                raise InputError(
                    f"--shape gives {name} as {format_shape(shape)}, but it must be {format_shape(expected)}."
                )
    _check_limits(spec, [largest for _, _, largest in bounds.values()])
    return {name: ShapeRange(min=low, opt=usual, max=high) for name, (low, usual, high) in bounds.items()}


def parse_shapes(texts: Sequence[str]) -> dict[str, list[Shape]]:
    """Every shape given for each name, spelled `a:1x3x8x8,b:1x2` (trtexec) or `a:[1,3,8,8] b:[1,2]` (Polygraphy)."""
    shapes = defaultdict(list)
    for text in map(str.strip, texts):
        position = 0
        while position == 0 or position < len(text):
            if not (match := _SHAPE.match(text, position)):
                raise InputError(
                    f"Cannot read the shape {text[position:][:60]!r}. "
                    "Write it as images:1x3x800x1344 or images:[1,3,800,1344]."
                )
            shapes[match["name"]].append(tuple(map(int, re.findall(_SIDE, match["sides"]))))
            position = match.end()
    return dict(shapes)


def parse_size(size: str | Size) -> Size:
    """(height, width), from `HxW`."""
    if isinstance(size, str):
        if not (match := re.fullmatch(rf"\s*({_SIDE})\s*[xX]\s*({_SIDE})\s*", size)):
            raise InputError(f"Cannot read the image size {size[:60]!r}. Write height x width, such as 1080x1920.")
        size = int(match[1]), int(match[2])
    check_image_size("The image size", *size)
    return size


def _given_bounds(spec: ModelSpec, shapes: dict[str, list[Shape]]) -> dict[str, _Bounds]:
    """For each name, the smallest range that holds all of its shapes, tuned for the middle one."""
    bounds = {}
    for name, found in shapes.items():
        if name not in spec.input_names:
            raise InputError(unknown_name("input", name[:60], spec.input_names))
        rank = 2 if name == "image_sizes" else 4
        for shape in found:
            if len(shape) != rank or 0 in shape:
                raise InputError(
                    f"--shape gives {name} as {format_shape(shape)[:60]}, but it has {rank} axes, none of them 0."
                )
        axes = list(zip(*found, strict=True))
        bounds[name] = tuple(map(min, axes)), sorted(found, key=math.prod)[len(found) // 2], tuple(map(max, axes))
    return bounds


def _batch_bounds(given: dict[str, _Bounds], max_batch: int | None) -> Shape:
    if not given:
        return 1, max_batch or 1, max_batch or DEFAULT_MAX_BATCH
    batches = {name: tuple(shape[0] for shape in bounds) for name, bounds in given.items()}
    first, (low, usual, high) = next(iter(batches.items()))
    for name, (other_low, _, other_high) in batches.items():
        if (other_low, other_high) != (low, high):
            raise InputError(
                f"--shape gives {first} a batch of {low} to {high}, but {name} {other_low} to {other_high}. "
                "Make them the same."
            )
    if max_batch and max_batch < high:
        raise InputError(f"--shape has a batch of {high}, but --max-batch is {max_batch}. Leave one out.")
    return (1, usual, max_batch) if max_batch else (low, usual, high)


def _photo_size(spec: ModelSpec, given: dict[str, _Bounds], size: Size | None) -> Size:
    """The one size of photo that an end-to-end engine takes. Its resize is worked out as the engine is built."""
    sizes = {size} if size else {(shape[1], shape[2]) for shape in given.get("photos", ())}
    if len(sizes) != 1:
        raise InputError(
            "This model is end-to-end, so its engine resizes photos of one size. Give that size, such as "
            "--image-size 1080x1920. For photos of many sizes, export without --end-to-end."
        )
    photo_size = sizes.pop()
    check_image_size("The photo", *photo_size)
    _image_bounds(spec, {}, photo_size)  # refuses a photo that pads to a size that the model is not right for
    return photo_size


def _image_bounds(spec: ModelSpec, given: dict[str, _Bounds], photo_size: Size | None) -> Sequence[Shape]:
    """The smallest, usual and largest (height, width) of `images`, all of them sizes that the model is right for."""
    recipe, valid = spec.preprocess, spec.valid_sizes
    sizes: Sequence[Shape]
    if "images" in given:
        sizes = [shape[2:] for shape in given["images"]]
    elif photo_size:
        sizes = [_padded(recipe, photo_size)] * 3
    else:
        sizes = _default_image_bounds(recipe)
        if valid:
            sizes = [_nearest_valid(size, valid, recipe.size_divisible if recipe else 1) for size in sizes]
    if valid:
        for size in sizes:
            valid.check(*size)
    return sizes


def _padded(recipe: PreprocessSpec | None, photo_size: Size) -> Shape:
    return padded_size(recipe, resized_size(recipe, photo_size)) if recipe else _round_up(photo_size, 32)


def _default_image_bounds(recipe: PreprocessSpec | None) -> Sequence[Shape]:
    if recipe is None:
        return _USUAL_IMAGES
    usual = _padded(recipe, _USUAL_PHOTO)
    if recipe.fixed_size:
        return [usual] * 3
    if recipe.min_size == 0 or recipe.max_size > _LARGEST_DEFAULT_SIDE:
        raise InputError("This model puts no practical bound on a photo's size. Give --image-size or --shape.")
    longest = longest_side(recipe)
    return padded_size(recipe, (1, 1)), usual, padded_size(recipe, (longest, longest))


def _nearest_valid(size: Shape, valid: ValidSizes, multiple: int) -> Shape:
    """`size`, brought within `valid`. Its sides stay multiples of `multiple`, as those of a padded image are."""
    lows = _round_up(valid.smallest, multiple)
    highs = [side - side % multiple for side in valid.largest]
    return tuple(min(max(side, low), high) for side, low, high in zip(size, lows, highs, strict=True))


def _head_bounds(spec: ModelSpec, given: dict[str, _Bounds], size: Size | None) -> dict[str, list[Shape]]:
    """Each head's channels and grid. A level that was not given follows from the first that was."""
    strides = spec.proposals.strides
    grids = {
        level: [shape[2:] for shape in given[name]]
        for level in range(len(strides))
        for name in (f"deltas_{level}", f"objectness_{level}")
        if name in given
    }
    images: Sequence[Shape] = _USUAL_IMAGES
    if grids:
        level = min(grids)
        images = [tuple(side * strides[level] for side in grid) for grid in grids[level]]
    elif size:  # frameworks pad a pyramid's image to 32 or 64, and a single level's not at all
        images = size, _round_up(size, 32 if len(strides) > 1 else 1), _round_up(size, 64)
    bounds = {}
    for level, (stride, anchors) in enumerate(zip(strides, spec.proposals.anchors_per_cell, strict=True)):
        smallest = tuple(max(side // stride, 1) for side in images[0])  # some backbones round down
        found = grids.get(level) or [smallest, *(tuple(-(-side // stride) for side in image) for image in images[1:])]
        bounds[f"objectness_{level}"] = [(anchors, *grid) for grid in found]
        bounds[f"deltas_{level}"] = [(4 * anchors, *grid) for grid in found]
    return bounds


def _round_up(size: Size, multiple: int) -> Shape:
    return tuple(side + -side % multiple for side in size)


def _check_limits(spec: ModelSpec, largest: list[Shape]) -> None:
    if (batch := largest[0][0]) > limits.MAX_BATCH:
        raise InputError(f"--shape has a batch of {batch}. The limit is {limits.MAX_BATCH}.")
    if spec.kind == "postprocessor":
        levels = spec.proposals.levels
        check_head_shapes(spec.proposals, largest[:levels], largest[levels:-1], largest[-1])
    elif not spec.end_to_end:
        check_image_size("The largest input", *largest[0][2:])

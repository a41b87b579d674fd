"""Putting the pre- and post-processing of `rpnkit.runtime` around an exported graph."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import DataType

from rpnkit.errors import InputError
from rpnkit.export.end_to_end import resizing
from rpnkit.export.end_to_end.sizes import Size, resized_size
from rpnkit.export.end_to_end.tensors import Builder, Tensor
from rpnkit.runtime.postprocessing import drops_empty_boxes
from rpnkit.runtime.preprocessing import recipe_of
from rpnkit.spec import ModelSpec, PreprocessSpec
from rpnkit.spec.sizes import ValidSizes

_RESIZERS = {
    "float-bilinear": resizing.float_bilinear,
    "pillow-bilinear": resizing.pillow_bilinear,
    "opencv-bilinear": resizing.opencv_bilinear,
}


def end_to_end_recipe(spec: ModelSpec) -> PreprocessSpec:
    """The model's recipe, or an error that says why it cannot go into the graph."""
    recipe = recipe_of(spec)
    if recipe.raw_values:
        raise InputError("This model takes raw 16-bit values, but an end-to-end file takes uint8. Drop --end-to-end.")
    if recipe.resize == "pillow-bilinear" and recipe.channels in (2, 4):
        raise InputError(
            f"Pillow resizes this model's {recipe.channels} channels as if the last were alpha, "
            "which an end-to-end file cannot do. Drop --end-to-end."
        )
    return recipe


def take_photos(model: ir.Model, spec: ModelSpec) -> None:
    """Make `model` take `photos`, uint8 [N, H, W, C] in RGB, and return its boxes in their pixels.

    `images` and `image_sizes` become inner tensors, and the old outputs get the names of `spec.graph_name`.
    """
    graph, recipe = model.graph, end_to_end_recipe(spec)
    photos = ir.val("photos", DataType.UINT8, ["batch", "height", "width", recipe.channels])

    before = Builder("preprocess")
    pixels = before.tensor(photos).to(DataType.FLOAT)  # TensorRT can do nothing else with uint8
    photo_size = pixels.size(1), pixels.size(2)
    size = resized_size(recipe, *photo_size)
    images, sides = _network_images(_RESIZERS[recipe.resize](pixels, recipe.channels, photo_size, size), size, spec)
    inputs = {
        "images": images,
        "image_sizes": before("Expand", sides.to(DataType.INT32), before.join(pixels.size(0), 2)),
    }
    for old in graph.inputs:
        assert old.name and old.shape
        new = inputs[old.name].value
        new.name, new.type = old.name, old.type
        new.shape = ir.Shape([side if isinstance(side, int) else None for side in old.shape])
        old.replace_all_uses_with(new)
    graph.inputs[:] = [photos]
    graph.insert_before(graph[0], before.nodes)

    after = Builder("postprocess")
    inner = dict(zip(spec.output_names, graph.outputs, strict=True))
    outputs = _in_photo_pixels({name: after.tensor(value) for name, value in inner.items()}, photo_size, size, spec)
    for name, old in inner.items():
        new = after("Identity", outputs[name]).value
        old.name, new.name, new.type, new.shape = spec.graph_name(name), name, old.type, old.shape
        graph.outputs[spec.output_names.index(name)] = new
    graph.extend(after.nodes)


def _network_images(planes: Tensor, size: Size, spec: ModelSpec) -> tuple[Tensor, Tensor]:
    """The resized planes on their canvas, normalised and padded; and the canvas's (height, width)."""
    op, recipe = planes.builder, recipe_of(spec)
    sides = op.join(*size)
    if recipe.source_channels != sorted(recipe.source_channels):
        planes = planes.take(recipe.source_channels, axis=1)
    if canvas := recipe.canvas:
        colour, grown = _per_channel(op, canvas.colour), _grown(sides, canvas.size, canvas.divisor)
        planes, sides = _padded(planes - colour, grown - sides, 0.0) + colour, grown
    if recipe.pixel_scale != 1:
        planes = planes * recipe.pixel_scale
    planes = (planes - _per_channel(op, recipe.mean)) / _per_channel(op, recipe.std)
    padded = _grown(sides, recipe.pad_size or (1, 1), recipe.size_divisible)
    if spec.valid_sizes:
        padded = _refusing_others(padded, spec.valid_sizes)
    return _padded(planes, padded - sides, float(recipe.pad_value)), sides


def _per_channel(op: Builder, values: Sequence[float]) -> Tensor:
    return op.tensor([float(value) for value in values]).unsqueeze(1, 2)


def _grown(sides: Tensor, least: tuple[int, int], multiple: int) -> Tensor:
    return (sides.at_least(least) + (multiple - 1)) // multiple * multiple


def _padded(planes: Tensor, margins: Tensor, value: float) -> Tensor:
    op = planes.builder
    return op("Pad", planes, op.join([0] * 6, margins), *([op("Squeeze", value, 0)] if value else []))


def _refusing_others(sides: Tensor, valid_sizes: ValidSizes) -> Tensor:
    """ONNX has no assertion. But a runtime refuses an index out of range, and prints the name of its node."""
    indices = sides.builder.tensor([0, 1])
    indices = indices + (sides < valid_sizes.smallest).choose(2, 0) + (sides > valid_sizes.largest).choose(2, 0)
    checked = sides.take(indices)
    sides.builder.nodes[-1].name = f"After resizing and padding, this model is right only for sizes {valid_sizes}"
    return checked


def _in_photo_pixels(outputs: dict[str, Tensor], photo_size: Size, size: Size, spec: ModelSpec) -> dict[str, Tensor]:
    op = outputs["boxes"].builder
    corner = op.join(*photo_size[::-1] * 2).to(DataType.FLOAT)
    boxes = outputs["boxes"] * (corner / op.join(*size[::-1] * 2).to(DataType.FLOAT))
    if not drops_empty_boxes(spec):
        return outputs | {"boxes": boxes}
    rows = spec.detections.max_detections if spec.detections else spec.proposals.output_size
    return _without_empty_boxes(outputs | {"boxes": boxes.at_least(0.0).at_most(corner)}, rows)


def _without_empty_boxes(outputs: dict[str, Tensor], rows: int) -> dict[str, Tensor]:
    """Move the rows whose box has an area to the front, in order, and zero the rest. Padding has no area either."""
    boxes = outputs["boxes"]
    op, batch = boxes.builder, boxes.size(0)
    x1, y1, x2, y2 = (boxes.take(column, axis=2).reshape(batch, rows) for column in range(4))
    has_area = ((x2 > x1) & (y2 > y1)).to(DataType.FLOAT)
    counts = op("ReduceSum", has_area, 1, keepdims=1)
    ranks = op.arange(op.tensor(rows)).to(DataType.FLOAT)
    order = op("TopK", has_area * float(rows) - ranks, rows, num_outputs=2)  # no two keys tie
    flat_order = order + op.arange(batch).unsqueeze(1) * rows
    is_real = (ranks < counts).unsqueeze(2)

    kept = {"counts": counts.reshape(-1).to(DataType.INT32)}
    for name, output in outputs.items():
        if name != "counts":
            zero = op.tensor(0).to(DataType.INT32 if name == "labels" else DataType.FLOAT)
            moved = op("Flatten", output, axis=2).take(flat_order)
            kept[name] = is_real.choose(moved, zero).reshape(op("Shape", output))
    return kept

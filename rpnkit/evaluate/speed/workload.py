"""The inputs that latency is measured on: a few of the user's images of one shape, or else a made-up one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from rpnkit.evaluate.data.samples import Sample
from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.runtime.preprocessing import Size, network_size, recipe_of
from rpnkit.spec import ModelSpec
from rpnkit.spec.record import Record

Shapes = dict[str, tuple[int, ...]]

MADE_UP = "(made up)"
_LOOKED_AT, _TIMED = 16, 4
_PATCH = 8  # neighbouring cells score alike in real heads, and that is what gives NMS its work


class Workload(Record):
    """What a model was timed on."""

    inputs: list[str]
    made_up: bool
    photo_size: tuple[int, int] | None  # before resizing
    shapes: dict[str, tuple[int, ...]]  # of the model's inputs, at batch 1
    threads: int


def choose_images(samples: Iterable[Sample]) -> list[Sample]:
    """The first few images of the commonest size among the first samples. One size makes a latency mean something."""
    groups = defaultdict(list)
    for image in islice(_single_images(samples), _LOOKED_AT):
        arrays = image.inputs.values() if image.photo is None else [image.photo]
        groups[tuple(array.shape for array in arrays)].append(image)
    return max(groups.values(), key=len)[:_TIMED]


def _single_images(samples: Iterable[Sample]) -> Iterator[Sample]:
    for sample in samples:
        if sample.photo is not None or len(sample.inputs["image_sizes"]) == 1:
            yield sample
            continue
        for row in range(len(sample.inputs["image_sizes"])):
            inputs = {name: array[row, None] for name, array in sample.inputs.items()}
            yield Sample(f"{sample.name}[{row}]", sample.digest, None, inputs)


def made_up_photo(spec: ModelSpec, size: Size) -> Sample:
    """Seeded coloured patches."""
    planes = 255 * _patches((recipe_of(spec).channels, *size), 4 * _PATCH)
    return Sample(MADE_UP, "", planes.astype(np.uint8).transpose(1, 2, 0).copy(), {})


def made_up_tensors(spec: ModelSpec, shapes: Shapes) -> Sample:
    """Seeded inputs for one image of a batch with those `shapes`."""
    random, inputs = np.random.default_rng(0), {}
    for name in spec.input_names[:-1]:
        shape = (1, *shapes[name][1:])
        values = random.normal(0, 0.2, shape)
        inputs[name] = (values if name.startswith("deltas") else values + 4 * _patches(shape, _PATCH) - 3).astype("f")
    stride = spec.proposals.strides[0] if spec.kind == "postprocessor" else 1
    inputs["image_sizes"] = np.array([shapes[spec.input_names[0]][2:]], np.int32) * stride
    return Sample(MADE_UP, "", None, inputs)


def _patches(shape: tuple[int, ...], side: int) -> Array:
    *rest, height, width = shape
    coarse = np.random.default_rng(shape).random((*rest, height // side + 1, width // side + 1), np.float32)
    return coarse.repeat(side, -2).repeat(side, -1)[..., :height, :width]


def input_shapes(spec: ModelSpec, sample: Sample) -> Shapes:
    """The shapes that a model with `spec` is given for `sample`."""
    if sample.photo is None:
        return {name: sample.inputs[name].shape for name in spec.input_names}
    if spec.end_to_end:
        return {"photos": (1, *sample.photo.shape)}
    return {"images": (1, recipe_of(spec).channels, *network_size(spec, sample.photo.shape[:2])), "image_sizes": (1, 2)}

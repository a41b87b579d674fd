"""Running a model on examples, in batches that really form."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from rpnkit.evaluate.parity.cases import Example
from rpnkit.evaluate.parity.matching import Rows, malformation
from rpnkit.runtime import Model
from rpnkit.runtime.preprocessing import network_size
from rpnkit.spec import ModelSpec

_LARGE_BATCHES = 2  # how many batches run at each size over two; sizes one and two take every example


def run_batch(model: Model, examples: Sequence[Example]) -> list[Rows | str]:
    """Each example's boxes, or else what is malformed about them, from one call of the model."""
    photos = [example.sample.photo for example in examples if example.sample.photo is not None]
    if photos:
        (batch,) = model.preprocess(photos, len(photos))
        inputs = batch.inputs
    else:
        inputs = {name: np.concatenate([e.inputs[name] for e in examples]) for name in model.spec.input_names}
    returned = model.infer(inputs)
    outputs = {name: returned[name] for name in model.spec.output_names}
    faults = [malformation(model.spec, outputs, row) for row in range(len(examples))]
    if any(faults):
        return [fault or "is malformed for another image of this batch." for fault in faults]
    if photos:
        return [Rows.from_detections(found) for found in model.postprocess(batch, outputs)]
    return [Rows.from_outputs(outputs, row) for row in range(len(examples))]


def run_at_size(model: Model, examples: Sequence[Example], size: int) -> Iterator[tuple[Example, Rows | str]]:
    """The results of full batches of `size`. Examples of one shape go together, and repeat to fill a batch."""
    by_shape = defaultdict(list)
    for example in examples:
        by_shape[_shape(model.spec, example)].append(example)
    groups = [group[start : start + size] for group in by_shape.values() for start in range(0, len(group), size)]
    groups.sort(key=len, reverse=True)
    for group in groups if size <= 2 else groups[:_LARGE_BATCHES]:
        results = run_batch(model, list(islice(cycle(group), size)))
        for place, example in enumerate(group):
            yield from ((example, found) for found in _distinct(results[place :: len(group)]))
    if size > 1 and len({(example.sample.digest, example.index) for example in groups[0]}) == 1:
        # Repeats would hide a fault that mixes two images, so the example also runs beside its mirror image.
        example = max(examples, key=lambda example: len(example.answer.rows))
        others = [_mirrored(example)] * (size - 1)
        results = [run_batch(model, [example, *others])[0], run_batch(model, [*others, example])[-1]]
        yield from ((example, found) for found in _distinct(results))


def _distinct(results: Sequence[Rows | str]) -> list[Rows | str]:
    """One example's results without the repeats, which would count each of its differences again."""
    first = results[0]

    def repeats(found: Rows | str) -> bool:
        if isinstance(first, str) or isinstance(found, str):
            return found == first
        return len(found) == len(first) and all(map(np.array_equal, found.arrays().values(), first.arrays().values()))

    return [first, *(found for found in results[1:] if not repeats(found))]


def _shape(spec: ModelSpec, example: Example) -> tuple[object, ...]:
    if (photo := example.sample.photo) is None:
        return tuple(array.shape for array in example.inputs.values())
    return photo.shape if spec.end_to_end else network_size(spec, photo.shape[:2])


def _mirrored(example: Example) -> Example:
    photo = None if example.sample.photo is None else np.ascontiguousarray(example.sample.photo[:, ::-1])
    inputs = {name: array if name == "image_sizes" else array[..., ::-1] for name, array in example.inputs.items()}
    return replace(example, sample=replace(example.sample, photo=photo, inputs=inputs), index=0)

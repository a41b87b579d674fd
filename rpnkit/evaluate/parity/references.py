"""Opening a reference: a source that is run on the user's data, or a saved record of that."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from rpnkit.errors import InputError, require
from rpnkit.evaluate.data.samples import Data, DataFile, as_items, find_data, read_sample
from rpnkit.evaluate.parity.cases import Case, Cases, Reference
from rpnkit.evaluate.parity.saved import is_saved_reference, save_reference, saved_reference
from rpnkit.evaluate.parity.settings import check_comparable
from rpnkit.frameworks import Source
from rpnkit.spec import ModelSpec

__all__ = ["Reference", "is_saved_reference", "live_reference", "open_reference", "save_reference"]

_MEASURED_AMONG = 4  # how many of the first files are searched for one on which to measure rounding


def open_reference(
    model: ModelSpec,
    data: Data | None,
    name: str | None,
    load_source: Callable[[], Source],
    bit_depth: int | None = None,
) -> Reference:
    """What `--reference name` and `--data` come to. `load_source` is called unless `name` is None or a saved one."""
    items = as_items(data)
    if name is not None and is_saved_reference(name):
        if bit_depth is not None:
            raise InputError(f"--bit-depth cannot be used with {name}, which holds its photos as they were read then.")
        return saved_reference(name, model, find_data(items, model) if items else ())
    if not items:
        other = f"{name} is not one" if name else "give that with --reference"
        raise InputError(f"Give the data to verify on with --data. Only a saved reference holds its own: {other}.")
    if name is not None and Path(name).is_file() and Path(name).suffix.lower() in (".npz", ".safetensors"):
        raise InputError(
            f"{name} is not a file that --save-reference wrote, or its start is damaged. "
            "Give head outputs with --data, and a checkpoint with --weights."
        )
    files = find_data(items, model, bit_depth)
    return live_reference(model, files, None if name is None else load_source(), name)


def live_reference(model: ModelSpec, files: Sequence[DataFile], source: Source | None, name: str | None) -> Reference:
    """`source`, called `name`, on `files`. With no source, a post-processor is held to its own spec."""
    if source is None and model.kind != "postprocessor":
        raise InputError(
            f"A {model.kind} is verified against the model that it came from. "
            "Give --reference SOURCE, or a file that --save-reference wrote."
        )
    for module in ("torch", "torchvision"):
        require(module, "export", "Computing a reference (a saved one, with --reference FILE, needs nothing more)")
    from rpnkit.evaluate.parity.expectations import expect, rounding_of

    if source is None or model.kind == "postprocessor":
        whole = source.spec if source else model
        source = Source(ModelSpec.of_postprocessor(whole.proposals).replace(assumed=whole.assumed), whole.proposals)
        description = "the PyTorch reference, with " + (f"the spec of {name}" if name else "the model's own spec")
    elif source.reference_is_ours:
        description = f"{name}, run by rpnkit's own code for that framework, and not by the framework itself"
    elif source.detector is not None and not all(file.is_photo for file in files):
        description = f"{name}: on tensors, its networks with the PyTorch reference's stages between them"
    else:
        description = f"{name}, run by its own code"
    check_comparable(model, source.spec, name)

    def compute() -> Iterator[Case]:
        first_samples = [read_sample(file, model) for file in files[:_MEASURED_AMONG] if model.steps_of("network")]
        rounding = None
        for file in files:
            sample = read_sample(file, model)
            try:
                rounding = rounding or rounding_of(source, first_samples)
                answers = expect(source, sample, rounding)
            except InputError as error:
                raise InputError(f"The reference cannot run on {file.path}. {error}") from error
            if not all(np.isfinite(array).all() for answer in answers for array in answer.rows.arrays().values()):
                raise InputError(f"The reference gives NaN or Inf for {file.path}. Check its weights.")
            yield Case(sample, answers, rounding)

    return Reference(source.spec, description, Cases(compute), len(files), source, [file.path for file in files])

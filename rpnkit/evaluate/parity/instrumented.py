"""A copy of an ONNX file that also returns every tensor between two steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.cases import Example
from rpnkit.files import StrPath
from rpnkit.runtime import Model, load
from rpnkit.runtime.formats.onnx_file import read_proto
from rpnkit.spec.steps import PER_LEVEL

_INSIDE_PROPOSALS = ("candidate_boxes", "candidate_logits", "kept_logits")


@contextmanager
def instrumented(path: StrPath, model: Model, threads: int | None) -> Iterator[Model]:
    """The copy of `model`, which was loaded from `path`. An engine cannot be opened, and stands for itself."""
    if not model.traits.can_instrument:
        yield model
        return
    spec, proto = model.spec, read_proto(path)
    wanted = {spec.graph_name(name) for step in spec.steps for name in (*step.inputs, *step.outputs)}
    wanted = wanted.union(_INSIDE_PROPOSALS) - {output.name for output in proto.graph.output}
    for node in proto.graph.node:
        for name in node.output:
            stem, _, level = name.rpartition("_")
            if name in wanted or (stem in PER_LEVEL and level.isdigit()):
                proto.graph.output.add(name=name)
    with TemporaryDirectory(prefix="rpnkit-") as folder:
        copy = Path(folder, Path(path).name)
        copy.write_bytes(proto.SerializeToString())
        opened = load(copy, model.device, threads)
    with opened:
        yield opened


def tensors_of(copy: Model, example: Example) -> dict[str, Array]:
    """The copy's inputs and outputs for that example alone, under the names that the steps give them."""
    photo = example.sample.photo
    inputs = example.inputs if photo is None else copy.preprocess([photo])[0].inputs
    tensors = inputs | copy.infer(inputs)
    for name in copy.spec.output_names:
        if (inner := copy.spec.graph_name(name)) in tensors:
            tensors[name] = tensors.pop(inner)
    return tensors

"""A copy of an ONNX file that also returns every tensor on a border between two stages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rpnkit.files import StrPath
from rpnkit.runtime import Model, load
from rpnkit.runtime.formats.onnx_file import read_proto

_BORDERS = re.compile(
    r"(features|objectness|deltas)_\d+|candidate_(boxes|logits)|kept_logits|proposal_(boxes|scores|counts)"
    r"|(box|mask)_pooled|class_logits|box_deltas"
)


@contextmanager
def instrumented(path: StrPath, model: Model, threads: int | None) -> Iterator[Model]:
    """The copy of `model`, which was loaded from `path`. An engine cannot be opened, and stands for itself."""
    if model.backend != "onnxruntime":
        yield model
        return
    proto = read_proto(path)
    returned = {output.name for output in proto.graph.output}
    for node in proto.graph.node:
        for name in node.output:
            if _BORDERS.fullmatch(name) and name not in returned:
                proto.graph.output.add(name=name)
    with TemporaryDirectory(prefix="rpnkit-") as folder:
        copy = Path(folder, Path(path).name)
        copy.write_bytes(proto.SerializeToString())
        opened = load(copy, model.device, threads)
    with opened:
        yield opened

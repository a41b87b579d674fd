"""A detector's irregular stages, with the networks taken out."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

import rpnkit
from rpnkit import runtime
from rpnkit.export import to_onnx
from scripts.benchmark.answers import Found, OnePhoto, agreement_with, pasted
from scripts.benchmark.inputs import as_tensor, detector_with_classes, photo
from scripts.benchmark.peers import exported_by_torchvision
from scripts.benchmark.proposals import ACCELERATE, EAGER, EXPORT, ONNX
from scripts.benchmark.racing import Contender, Result, Track
from support.cases import small_detector
from support.models import exported_detector, session

_NETWORKS = ("transform", "backbone", "rpn.head", "roi_heads.box_head", "roi_heads.box_predictor")
_MASK_NETWORKS = ("roi_heads.mask_head", "roi_heads.mask_predictor")


def stages(track: Track) -> Iterator[Result]:
    yield from _race_stages(track, "Stages of Mask R-CNN", small_detector().mask_rcnn, exported_detector())


def classes(track: Track) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for count in (1, 80, 1203):
            build, path = partial(detector_with_classes, count), Path(folder, "detector.onnx")
            to_onnx(build(), path)
            yield from _race_stages(track, f"Stages of Faster R-CNN, {count:,} class{'es' * (count > 1)}", build, path)


def _race_stages(track: Track, work: str, build: Callable[[], nn.Module], path: Path) -> Iterator[Result]:
    """Each contender is handed what its own networks returned for the photo."""
    photos = _photos()
    agreement = agreement_with(build(), photos)
    eager, fast = _Hollow(build(), photos), _Hollow(rpnkit.accelerate(build()), photos)
    legacy, ours = exported_by_torchvision(eager, eager.recorded[0], dynamic_rows=True), _hollow_file(path, photos)
    contenders = {
        ONNX: Contender(ours, agreement),
        ACCELERATE: Contender(lambda i: fast(*fast.recorded[i])[0], agreement),
        EAGER: Contender(lambda i: eager(*eager.recorded[i])[0], agreement),
        EXPORT: Contender(lambda i: legacy(eager.recorded[i])[: -len(eager.pooled)], agreement),
    }
    laps = track.race(work, contenders, len(photos))
    yield laps.result(ONNX, EAGER, EXPORT)
    yield laps.result(ACCELERATE, EAGER, EXPORT)


def _photos() -> list[np.ndarray]:
    """Of one size, since torchvision's export returns wrong boxes at some sizes that it was not traced at."""
    return [photo(number, (480, 640)) for number in range(4)]


class _Hollow(nn.Module):
    """A torchvision detector that takes its networks' outputs as inputs, and also returns what it pools for them."""

    def __init__(self, model: nn.Module, photos: Sequence[np.ndarray]) -> None:
        super().__init__()
        self.outputs: dict[str, Any] = {}
        self.pooled: dict[str, Tensor] = {}
        self.recorded: list[list[Tensor]] = []
        for name in _NETWORKS + _MASK_NETWORKS * model.roi_heads.has_mask():
            network = model.get_submodule(name)
            network.forward = partial(self._call_once, name, network.forward)
        model.require_no_new = lambda overrides: None  # or an accelerated model refuses its replaced transform
        self.whole, self.image = OnePhoto(model), as_tensor(photos[0])
        for pixels in photos:
            self.outputs = {}
            self.whole(as_tensor(pixels))
            self.resized = self.outputs.pop("transform")  # only its sizes are read
            tensors, self.layout = tree_flatten(self.outputs)
            self.recorded.append(tensors)
        self.eval()

    def _call_once(self, name: str, network: Callable, *inputs: Any) -> Any:
        if name.endswith("_head"):
            self.pooled[name] = inputs[0]
        if name not in self.outputs:
            self.outputs[name] = network(*inputs)
        return self.outputs[name]

    def forward(self, *recorded: Tensor) -> tuple[Found, list[Tensor]]:
        self.outputs = tree_unflatten(recorded, self.layout) | {"transform": self.resized}
        return self.whole(self.image), list(self.pooled.values())


def _hollow_file(path: Path, photos: Sequence[np.ndarray]) -> Callable[[int], Found]:
    """The same for our file, whose graph is cut at each tensor that a network hands to a stage."""
    model, spec = ir.load(path), runtime.read_spec(path)
    graph, batches = model.graph, [runtime.preprocess(spec, [pixels])[0] for pixels in photos]
    ours = [node for node in graph if node.domain == "rpnkit" and not node.op_type.startswith("Convolution")]
    cut = list({value: None for node in ours for value in node.inputs if value.producer() not in (None, *ours)})
    graph.outputs.extend(cut)
    full, names = session(ir.to_proto(model).SerializeToString()), [value.name for value in cut]
    feeds = [batch.inputs | dict(zip(names, full.run(names, batch.inputs), strict=True)) for batch in batches]
    graph.outputs[-len(cut) :] = [node.outputs[0] for node in ours if node.op_type.startswith("MultiLevelRoiAlign")]
    for value in cut:
        graph.inputs.append(ir.val(value.name, value.dtype, value.shape))
        value.name += "_unused"
        value.replace_all_uses_with(graph.inputs[-1])
    RemoveUnusedNodesPass()(model)
    hollow = session(ir.to_proto(model).SerializeToString())

    def run(i: int) -> Found:
        outputs = dict(zip(spec.output_names, hollow.run(None, feeds[i]), strict=False))
        return pasted(runtime.postprocess(spec, batches[i], outputs)[0])

    return run

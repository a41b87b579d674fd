"""A detector whose stages trace as function calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rpnkit.export.detections import SelectDetections
from rpnkit.export.gpu_pooling import OperatorRoiAlign, SampledRoiAlign
from rpnkit.export.pooling import MultiLevelRoiAlign
from rpnkit.export.proposals import Proposals
from rpnkit.export.ranking import differs_on_gpu
from rpnkit.export.rows import PadRows, pack_all_rows, pack_rows
from rpnkit.export.tracing import stage
from rpnkit.reference import Detector, operations
from rpnkit.reference.cascade import class_probabilities, refine_boxes
from rpnkit.runtime.formats.block_sizes import block_rows
from rpnkit.spec import Backend, Step
from rpnkit.spec.record import Record


class TracedDetector(nn.Module):
    """(images, image_sizes, *rows) to the tensors of `Detector.trace` that `names` lists.

    The heads' row counts depend on the data. `rows` has a stand-in for each `roi_align` step, which lends its head
    an ordinary dynamic size that any network traces with. The writer then replaces it with the pooled tensor itself.
    """

    def __init__(self, detector: Detector, names: Sequence[str]) -> None:
        super().__init__()
        self.detector, self.names = detector, names

    def forward(self, images: Tensor, image_sizes: Tensor, *rows: Tensor) -> list[Tensor]:
        poolings = self.detector.spec.steps_of("roi_align")
        row_counts = {step.name: stand_in.shape[0] for step, stand_in in zip(poolings, rows, strict=True)}
        tensors = self.detector.trace(images, image_sizes, _tracing_backend(row_counts))
        return [tensors[name] for name in self.names]


def _tracing_backend(row_counts: Mapping[str, Any]) -> Backend[operations.Entry]:
    """`row_counts` has the symbolic number of rows that each `roi_align` step gives, by the step's name."""
    return Backend(
        "the exporter",
        {
            "network": operations.run_network,
            "propose": lambda step, *inputs: Proposals(step.spec).forward(*inputs),
            "roi_align": lambda step, *inputs: _roi_align(step, row_counts[step.name], *inputs),
            "pad_rows": lambda step, packed, boxes, counts: [_unpack_rows(step, packed, counts, boxes.shape[1])],
            "refine_boxes": partial(_same_everywhere, "RefineBoxes", refine_boxes),
            "class_scores": partial(_same_everywhere, "ClassScores", class_probabilities),
            "select_detections": _select_detections,
            "pick_class": _pick_class,
        },
    )


def _roi_align(step: Step, rows: Any, features: Sequence[Tensor], boxes: Tensor, counts: Tensor) -> Sequence[Tensor]:
    spec = step.spec
    features = [features[level] for level in spec.features]
    bodies = {"": MultiLevelRoiAlign(spec), "_cuda": OperatorRoiAlign(spec), "_plain": SampledRoiAlign(spec)}
    name, channels = f"MultiLevelRoiAlign_{step.name}", features[0].shape[1]
    outputs = [(torch.float32, (rows, channels, spec.output_size, spec.output_size))]
    if (block := block_rows(step, boxes.shape[1], channels)) < boxes.shape[1]:
        # The graph makes no use of this call. Its body rides along, for plugins/row_blocks.py.
        stage(name, {f"_rows_{block}": SampledRoiAlign(spec)}, [*features, boxes[:, :block], counts], outputs)
    return stage(name, bodies, [*features, boxes, counts], outputs)


class _WithSpec(nn.Module):
    """`function` bound to its `spec`, in a form that the cache of bodies can tell from others."""

    def __init__(self, function: Callable[..., Tensor], spec: Record) -> None:
        super().__init__()
        self.function, self.spec = function, spec

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self.spec, *inputs)


def _same_everywhere(title: str, function: Callable[..., Tensor], step: Step, *inputs: Tensor) -> Sequence[Tensor]:
    """A stage whose one body is the reference's `function`. Its output is shaped as its first input."""
    body = _WithSpec(function, step.spec)
    return stage(f"{title}_{step.name}", {"": body}, inputs, [(torch.float32, inputs[0].shape)])


def _select_detections(step: Step, proposals: Tensor, *others: Tensor) -> Sequence[Tensor]:
    bodies = {"": SelectDetections(step.spec), "_plain": SelectDetections(step.spec, "plain")}
    if differs_on_gpu(step.spec.max_detections, proposals.shape[1] * step.spec.num_classes):
        bodies["_cuda"] = SelectDetections(step.spec, "cuda")
    rows = (proposals.shape[0], step.spec.max_detections)
    outputs = [(torch.float32, (*rows, 4)), (torch.float32, rows), (torch.int32, rows), (torch.int32, rows[:1])]
    return stage("SelectDetections", bodies, [proposals, *others], outputs)


def _pick_class(step: Step, logits: Tensor, *others: Tensor) -> Sequence[Tensor]:
    def pack(padded: Tensor, counts: Tensor) -> Tensor:
        bodies = {"": pack_rows, "_plain": pack_all_rows}
        return stage(f"PackRows_{step.name}", bodies, [padded, counts], [(padded.dtype, (logits.shape[0],))])[0]

    def unpack(packed: Tensor, counts: Tensor, size: int) -> Tensor:
        return _unpack_rows(step, packed, counts, size)

    return operations.picking(pack, unpack)(step, logits, *others)


def _unpack_rows(step: Step, packed: Tensor, counts: Tensor, size: int) -> Tensor:
    bodies = {"": PadRows(size), "_plain": PadRows(size, plain=True)}
    shape = (counts.shape[0], size, *packed.shape[1:])
    return stage(f"PadRows_{step.outputs[0]}", bodies, [packed, counts], [(packed.dtype, shape)])[0]

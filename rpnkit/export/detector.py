"""A detector whose stages trace as function calls."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rpnkit.export.detections import SelectDetections
from rpnkit.export.pooling import MultiLevelRoiAlign, PadRows, SampledRoiAlign, pack_all_rows, pack_rows
from rpnkit.export.proposals import Proposals
from rpnkit.export.tracing import stage
from rpnkit.reference import Detector, Stages
from rpnkit.spec import DetectionSpec, ProposalSpec, RoiAlignSpec

ROLES = ("box", "mask")


class TracedDetector(nn.Module):
    """(images, image_sizes, *rows) to the tensors of `Detector.trace` that `names` lists.

    The heads' row counts depend on the data. Each of `rows` is a stand-in that lends a head an ordinary dynamic
    size, which any network traces with. The writer then replaces it with the pooled tensor itself.
    """

    def __init__(self, detector: Detector, names: Sequence[str]) -> None:
        super().__init__()
        self.detector, self.names = detector, names

    def forward(self, images: Tensor, image_sizes: Tensor, *rows: Tensor) -> list[Tensor]:
        detector = copy.copy(self.detector)
        detector.stages = _TracedStages(images, [t.shape[0] for t in rows])
        tensors = detector.trace(images, image_sizes)
        return [tensors[name] for name in self.names]


class _TracedStages(Stages):
    def __init__(self, images: Tensor, rows: Sequence[Any]) -> None:
        self.images, self.heads, self.paddings = images, zip(ROLES, rows, strict=False), 0

    def propose(  # type: ignore[override]
        self, spec: ProposalSpec, objectness: Sequence[Tensor], deltas: Sequence[Tensor], sizes: Tensor, _: object
    ) -> tuple[Tensor, Tensor, Tensor]:
        return Proposals(spec).forward(objectness, deltas, sizes, self.images)

    def pool(self, spec: RoiAlignSpec, features: Sequence[Tensor], boxes: Tensor, counts: Tensor) -> Tensor:
        role, self.rows = next(self.heads)
        bodies = {"": MultiLevelRoiAlign(spec), "_plain": SampledRoiAlign(spec)}
        shape = (self.rows, features[0].shape[1], spec.output_size, spec.output_size)
        name = "MultiLevelRoiAlign" if role == "box" else f"MultiLevelRoiAlign_{role}"
        return stage(name, bodies, [*features, boxes, counts], [(torch.float32, shape)])[0]

    def select_detections(self, spec: DetectionSpec, *inputs: Tensor) -> Sequence[Tensor]:  # type: ignore[override]
        bodies = {"": SelectDetections(spec), "_plain": SelectDetections(spec, plain=True)}
        rows = (self.images.shape[0], spec.max_detections)
        outputs = [(torch.float32, (*rows, 4)), (torch.float32, rows), (torch.int32, rows), (torch.int32, rows[:1])]
        return stage("SelectDetections", bodies, inputs, outputs)

    def pack(self, padded: Tensor, counts: Tensor) -> Tensor:  # type: ignore[override]
        bodies = {"": pack_rows, "_plain": pack_all_rows}
        return stage("PackRows", bodies, [padded, counts], [(padded.dtype, (self.rows,))])[0]

    def pad(self, packed: Tensor, counts: Tensor, size: int) -> Tensor:  # type: ignore[override]
        tensor = ("class_logits", "box_deltas", "masks")[self.paddings]
        self.paddings += 1
        bodies = {"": PadRows(size), "_plain": PadRows(size, plain=True)}
        shape = (counts.shape[0], size, *packed.shape[1:])
        return stage(f"PadRows_{tensor}", bodies, [packed, counts], [(packed.dtype, shape)])[0]

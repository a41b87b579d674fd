"""The whole proposal stage as a module to put after an RPN head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rpnkit import reference
from rpnkit.export.candidates import SelectCandidates, candidates_per_level, needs_gpu_body
from rpnkit.export.ranking import differs_on_gpu
from rpnkit.export.suppression import MergeLevels, SuppressLevels, usual_candidates
from rpnkit.export.tracing import Body, stage
from rpnkit.spec import ProposalSpec


class Proposals(nn.Module):
    """`reference.propose` in eager mode, and three stages of standard operators when exported to ONNX."""

    def __init__(self, spec: ProposalSpec) -> None:
        super().__init__()
        self.proposal_spec = spec

    def forward(
        self,
        objectness: Sequence[Tensor],
        deltas: Sequence[Tensor],
        image_sizes: Tensor,
        images: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Padded boxes [N, K, 4], scores [N, K] and counts [N], as `reference.propose` describes them.

        Only the shape of `images` is read. It is needed if that is not the first level's grid times its stride.
        """
        spec = self.proposal_spec
        if not torch.onnx.is_in_onnx_export():
            padded_size = None if images is None else (images.shape[2], images.shape[3])
            return reference.propose(spec, objectness, deltas, image_sizes, padded_size)

        inputs = [*(t.float() for t in (*objectness, *deltas)), image_sizes, *([] if images is None else [images])]
        batch, size, single = image_sizes.shape[0], spec.output_size, torch.float32
        rows = (batch, spec.levels, candidates_per_level(spec, objectness))

        select: dict[str, Body] = {"": SelectCandidates(spec)}
        if needs_gpu_body(spec):
            select["_gpu"] = SelectCandidates(spec, gpu=True)
        names = ["candidate_boxes", "candidate_logits"]
        boxes, logits = stage("SelectCandidates", select, inputs, [(single, (*rows, 4)), (single, rows)], names)

        suppress = {"": SuppressLevels(spec)}
        if spec.iou_threshold is not None:
            suppress |= {"_native": SuppressLevels(spec, "native"), "_plain": SuppressLevels(spec, "plain")}
        (kept,) = stage("SuppressLevels", suppress, [boxes, logits], [(single, rows)], ["kept_logits"])

        merge = {"": MergeLevels(spec)}
        if differs_on_gpu(size, usual_candidates(spec)):
            merge["_gpu"] = MergeLevels(spec, gpu=True)
        outputs = [(single, (batch, size, 4)), (single, (batch, size)), (torch.int32, (batch,))]
        boxes, scores, counts = stage("MergeLevels", merge, [boxes, kept], outputs)
        return boxes, scores, counts

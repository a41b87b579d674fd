"""A two-stage detector as plain networks around the irregular stages, wired once for every backend."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rpnkit.reference.detections import select_detections
from rpnkit.reference.pooling import multi_level_roi_align
from rpnkit.reference.proposals import propose
from rpnkit.reference.rows import real_rows
from rpnkit.spec import ModelSpec, head_names


class Stages:
    """The irregular stages in plain PyTorch. Another backend overrides them.

    Between the stages, the heads see "packed" rows: here the real rows of all images, one after another.
    """

    propose = staticmethod(propose)
    pool = staticmethod(multi_level_roi_align)
    select_detections = staticmethod(select_detections)

    @staticmethod
    def pack(padded: Tensor, counts: Tensor) -> Tensor:
        """[N, R] to [rows], in the order that `pool` gives."""
        return padded[real_rows(counts, padded.shape[1])]

    @staticmethod
    def pad(packed: Tensor, counts: Tensor, size: int) -> Tensor:
        """[rows, ...] to [N, size, ...], zero padded."""
        padded = packed.new_zeros(len(counts), size, *packed.shape[1:])
        padded[real_rows(counts, size)] = packed
        return padded


class Detector(nn.Module):
    """The networks that an adapter found in a framework's model, with the spec of everything between them.

    Args:
        backbone: images [N, 3, H, W] to a list of feature maps, finest first.
        rpn_head: that list to (objectness, deltas), each a list by level.
        box_head: pooled features [rows, C, P, P] to (class logits, box deltas); None for a proposer.
        mask_head: pooled features to mask logits [rows, labels or 1, M, M].
    """

    def __init__(
        self,
        spec: ModelSpec,
        backbone: nn.Module,
        rpn_head: nn.Module,
        box_head: nn.Module | None = None,
        mask_head: nn.Module | None = None,
        stages: Stages | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.stages = spec, stages or Stages()
        self.backbone, self.rpn_head, self.box_head, self.mask_head = backbone, rpn_head, box_head, mask_head

    def forward(self, images: Tensor, image_sizes: Tensor) -> tuple[Tensor, ...]:
        """The outputs named in `spec.output_names`, from resized, normalised and padded images."""
        tensors = self.trace(images, image_sizes)
        return tuple(tensors[name] for name in self.spec.output_names)

    def trace(self, images: Tensor, image_sizes: Tensor) -> dict[str, Tensor]:
        """The outputs and every tensor that crosses a stage's border. An exported model gives them these names."""
        features = list(self.backbone(images))
        objectness, deltas = ([t.float() for t in part] for part in self.rpn_head(features))
        features = [t.float() for t in features]
        padded_size = (images.shape[2], images.shape[3])
        boxes, scores, counts = self.stages.propose(self.spec.proposals, objectness, deltas, image_sizes, padded_size)
        tensors = {f"features_{level}": feature for level, feature in enumerate(features)}
        tensors |= dict(zip(head_names(len(objectness)), [*objectness, *deltas], strict=True))
        if self.spec.kind == "proposer":
            return tensors | {"boxes": boxes, "scores": scores, "counts": counts}
        tensors |= {"proposal_boxes": boxes, "proposal_scores": scores, "proposal_counts": counts}
        tensors |= self.detect(features, boxes, counts, image_sizes)
        if self.spec.mask_pooling:
            tensors |= self.segment(features, tensors["boxes"], tensors["labels"], tensors["counts"])
        return tensors

    def detect(
        self, features: Sequence[Tensor], proposals: Tensor, counts: Tensor, image_sizes: Tensor
    ) -> dict[str, Tensor]:
        """The second stage, from padded proposals [N, R, 4]."""
        pooling, spec = self.spec.box_pooling, self.spec.detections
        assert pooling and spec and self.box_head is not None
        pooled = self.stages.pool(pooling, [features[i] for i in pooling.features], proposals, counts)
        logits, deltas = (self.stages.pad(t.float(), counts, proposals.shape[1]) for t in self.box_head(pooled))
        detections = self.stages.select_detections(spec, proposals, counts, logits, deltas, image_sizes)
        tensors = {"box_pooled": pooled, "class_logits": logits, "box_deltas": deltas}
        return tensors | dict(zip(("boxes", "scores", "labels", "counts"), detections, strict=True))

    def segment(self, features: Sequence[Tensor], boxes: Tensor, labels: Tensor, counts: Tensor) -> dict[str, Tensor]:
        """The masks [N, D, M, M] of padded detections, as probabilities inside each box."""
        pooling = self.spec.mask_pooling
        assert pooling and self.mask_head is not None
        pooled = self.stages.pool(pooling, [features[i] for i in pooling.features], boxes, counts)
        logits = self.mask_head(pooled)
        if logits.shape[1] == 1:
            logits = logits[:, 0]
        else:
            rows = torch.arange(logits.shape[0], device=logits.device)
            logits = logits[rows, self.stages.pack(labels, counts).long()]
        return {"mask_pooled": pooled, "masks": self.stages.pad(logits.float().sigmoid(), counts, boxes.shape[1])}

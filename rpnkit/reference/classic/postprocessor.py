"""maskrcnn-benchmark's `RPNPostProcessor`, on the reference's stages."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rpnkit.errors import InputError
from rpnkit.reference import tuned
from rpnkit.reference.boxes import clip_limits, decode
from rpnkit.reference.classic.box_coder import DIALECT, BoxCoder, coding_of
from rpnkit.reference.classic.boxlist import BoxList, cat_boxlist
from rpnkit.reference.classic.given_anchors import level_spec
from rpnkit.reference.proposals import Candidates, select_candidates, suppress_and_merge
from rpnkit.reference.ranking import best_first
from rpnkit.spec import BoxCoding, ProposalSpec


class RPNPostProcessor(nn.Module):
    """From anchors and RPN head outputs to a `BoxList` an image, whose field "objectness" holds probabilities.

    It runs on its inputs' device, and returns the class of `BoxList` that it is given, which may be upstream's.
    It knows no strides or sizes: to export, use `to_onnx(spec, path)` or `Proposals(spec)`.
    """

    def __init__(
        self,
        pre_nms_top_n: int,
        post_nms_top_n: int,
        nms_thresh: float,
        min_size: float,
        box_coder: Any = None,
        fpn_post_nms_top_n: int | None = None,
        fpn_post_nms_per_batch: bool = True,
    ) -> None:
        super().__init__()
        self.pre_nms_top_n, self.post_nms_top_n = pre_nms_top_n, post_nms_top_n
        self.nms_thresh, self.min_size = nms_thresh, min_size
        self.box_coder = BoxCoder((1.0, 1.0, 1.0, 1.0)) if box_coder is None else box_coder
        self.fpn_post_nms_top_n = post_nms_top_n if fpn_post_nms_top_n is None else fpn_post_nms_top_n
        self.fpn_post_nms_per_batch = fpn_post_nms_per_batch

    def forward(
        self,
        anchors: Sequence[Sequence[BoxList]],
        objectness: Sequence[Tensor],
        box_regression: Sequence[Tensor],
        targets: Sequence[BoxList] | None = None,
    ) -> list[BoxList]:
        """Each image's proposals, best first; in training, level by level if the merge is per batch, then `targets`.

        Args:
            anchors: for each image, for each level, [H * W * A, 4] with the image's size.
            objectness: [N, A, H, W] logits for each level.
            box_regression: [N, 4A, H, W] for each level.
        """
        counts = {len(objectness), len(box_regression), *map(len, anchors)}
        if len(counts) != 1 or not anchors or not objectness:
            raise InputError(
                f"There are {len(objectness)} levels of objectness and {len(box_regression)} of box_regression, but "
                f"anchors, a list for each image of a BoxList for each level, has {[len(a) for a in anchors]}."
            )
        steps = ("forward_for_single_feature_map", "select_over_all_levels")
        if all(getattr(getattr(self, name), "__func__", None) is getattr(RPNPostProcessor, name) for name in steps):
            merged = self._propose(anchors, objectness, box_regression)
            proposals = [_boxlist(found, like[0]) for found, like in zip(merged, anchors, strict=True)]
        else:  # a subclass has replaced a step, so take them one by one
            levels = zip(zip(*anchors, strict=True), objectness, box_regression, strict=True)
            per_level = [self.forward_for_single_feature_map(*level) for level in levels]
            proposals = [cat_boxlist(parts) for parts in zip(*per_level, strict=True)]
            proposals = self.select_over_all_levels(proposals) if len(objectness) > 1 else proposals
        return self.add_gt_proposals(proposals, targets) if self.training and targets is not None else proposals

    def forward_for_single_feature_map(
        self, anchors: Sequence[BoxList], objectness: Tensor, box_regression: Tensor
    ) -> list[BoxList]:
        """Each image's proposals on one level, after NMS and its cap, best first."""
        kept = self._propose([[image] for image in anchors], [objectness], [box_regression])
        return [_boxlist(found, like) for found, like in zip(kept, anchors, strict=True)]

    def select_over_all_levels(self, boxlists: Sequence[BoxList]) -> list[BoxList]:
        """The best `fpn_post_nms_top_n` of each image by "objectness"; in training, of the batch if that is asked."""
        chosen = self._select([boxes.get_field("objectness") for boxes in boxlists])
        return [boxes[rows] for boxes, rows in zip(boxlists, chosen, strict=True)]

    def add_gt_proposals(self, proposals: Sequence[BoxList], targets: Sequence[BoxList]) -> list[BoxList]:
        """Each image's proposals, followed by its ground truth with an objectness of 1."""
        if len(targets) != len(proposals):
            raise InputError(f"There are {len(proposals)} images, but targets for {len(targets)}.")
        joined = []
        for found, target in zip(proposals, targets, strict=True):
            truth = target.copy_with_fields([])
            truth.add_field("objectness", found.bbox.new_ones(len(truth)))
            joined.append(cat_boxlist([found, truth]))
        return joined

    def _spec(self, merge_cap: int | None = None) -> ProposalSpec:
        """Made at each call, since upstream's users change the attributes."""
        settings = (self.pre_nms_top_n, self.post_nms_top_n, self.nms_thresh, self.min_size)
        return level_spec(DIALECT, *settings, merge_cap=merge_cap, coding=_coding(self.box_coder))

    def _propose(
        self, anchors: Sequence[Sequence[BoxList]], objectness: Sequence[Tensor], deltas: Sequence[Tensor]
    ) -> list[Candidates]:
        for level in zip(zip(*anchors, strict=True), objectness, deltas, strict=True):
            _check_shapes(*level)
        several = len(objectness) > 1
        spec = self._spec(self.fpn_post_nms_top_n if several else None)
        images = [(image, [t[n] for t in objectness], [t[n] for t in deltas]) for n, image in enumerate(anchors)]
        if not (several and self._per_batch):
            return [_propose_for_image(spec, *image) for image in images]
        survivors = [
            [_propose_for_image(spec, [a], [o], [d]) for a, o, d in zip(*image, strict=True)] for image in images
        ]
        boxes, logits = ([torch.cat([level[i] for level in levels]) for levels in survivors] for i in (0, 1))
        return [(boxes[n][rows], logits[n][rows]) for n, rows in enumerate(self._select(logits))]

    @property
    def _per_batch(self) -> bool:
        return self.training and self.fpn_post_nms_per_batch

    def _select(self, scores: Sequence[Tensor]) -> Sequence[Tensor]:
        """For each image, an index of the rows that the merge keeps."""
        if not self._per_batch:
            return [best_first(image, self.fpn_post_nms_top_n) for image in scores]
        pooled = torch.cat(list(scores))
        chosen = torch.zeros_like(pooled, dtype=torch.bool)
        chosen[best_first(pooled, self.fpn_post_nms_top_n)] = True
        return chosen.split([len(image) for image in scores])


def make_rpn_postprocessor(config: Any, rpn_box_coder: Any, is_train: bool) -> RPNPostProcessor:
    """The post-processor that `config.MODEL.RPN` describes, for training or for testing."""
    rpn, phase = config.MODEL.RPN, "TRAIN" if is_train else "TEST"
    pre, post, merged = (getattr(rpn, f"{count}_NMS_TOP_N_{phase}") for count in ("PRE", "POST", "FPN_POST"))
    per_batch = getattr(rpn, "FPN_POST_NMS_PER_BATCH", True)  # older versions lack the key, and merge per batch
    return RPNPostProcessor(pre, post, rpn.NMS_THRESH, rpn.MIN_SIZE, rpn_box_coder, merged, per_batch)


def _propose_for_image(
    spec: ProposalSpec, anchors: Sequence[BoxList], objectness: Sequence[Tensor], deltas: Sequence[Tensor]
) -> Candidates:
    device = objectness[0].device
    limits = clip_limits(torch.tensor([anchors[0].size[1], anchors[0].size[0]], device=device), spec.coding)
    anchors_at = [partial(torch.index_select, level.bbox.to(device), 0) for level in anchors]
    if device.type == "cpu" and not any(t.requires_grad and torch.is_grad_enabled() for t in (*objectness, *deltas)):
        return tuned.propose_for_image(spec, objectness, deltas, anchors_at, limits)
    levels = zip(objectness, deltas, anchors_at, strict=True)
    return suppress_and_merge(spec, [select_candidates(spec, *level, limits) for level in levels], tuned.suppress)


def _coding(coder: Any) -> BoxCoding:
    """The coder's numbers. Its `decode` is not what runs, so one that computes something else is refused."""
    coding = coding_of(coder)
    if type(coder) is not BoxCoder:
        anchor, deltas = torch.tensor([[3.0, 5, 40, 70]]), torch.tensor([[0.3, -0.2, -0.5, 0.1]])
        if not torch.allclose(coder.decode(deltas, anchor), decode(anchor, deltas, coding), atol=1e-3):
            raise InputError(
                f"{type(coder).__name__}.decode is not maskrcnn-benchmark's. "
                "To use it, override forward_for_single_feature_map."
            )
    return coding


def _check_shapes(anchors: Sequence[BoxList], objectness: Tensor, deltas: Tensor) -> None:
    shape = list(objectness.shape)
    if len(shape) != 4 or list(deltas.shape) != [shape[0], 4 * shape[1], *shape[2:]]:
        raise InputError(
            f"objectness has shape {shape} and box_regression {list(deltas.shape)}, but they must be [N, A, H, W] "
            "and [N, 4A, H, W]. If they are channels-last, permute them with (0, 3, 1, 2)."
        )
    counts = [len(image.bbox) for image in anchors]
    if counts != [objectness[0].numel()] * shape[0]:
        raise InputError(
            f"objectness of shape {shape} needs {objectness[0].numel()} anchors for each of {shape[0]} image(s), "
            f"but there are {counts}."
        )
    if any(image.mode != "xyxy" for image in anchors):
        raise InputError("The anchors must be in mode 'xyxy'. Call convert('xyxy') on them.")


def _boxlist(found: Candidates, like: BoxList) -> BoxList:
    proposals = type(like)(found[0], like.size, "xyxy")
    proposals.add_field("objectness", found[1].sigmoid())
    return proposals

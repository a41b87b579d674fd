"""A spec for the classic layers, which are handed their anchors and so know no strides or sizes."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from rpnkit.spec import BoxCoding, ProposalSpec, limits


class _LayerSpec(ProposalSpec):
    given_coding: Any = None

    @property
    def coding(self) -> BoxCoding:
        return self.given_coding or super().coding


@lru_cache(maxsize=64)
def level_spec(
    dialect: str,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float = 0,
    *,
    merge_cap: int | None = None,
    coding: BoxCoding | None = None,
    nms_inclusive: bool = False,
) -> ProposalSpec:
    """Validated settings for `select_candidates` and `suppress_and_merge`; the anchor keys are placeholders.

    A `post_nms_top_n` of 0 or less is no limit, and so is no `merge_cap`. `coding` replaces the dialect's own.
    """
    level_cap = post_nms_top_n if post_nms_top_n > 0 else limits.MAX_K
    spec = _LayerSpec.from_dict(
        {"dialect": dialect, "strides": [1], "anchor_sizes": [[1]], "aspect_ratios": [1]}
        | {"pre_nms_top_n": pre_nms_top_n, "post_nms_top_n": level_cap, "min_size": min_size}
        | {"fpn_post_nms_top_n": level_cap if merge_cap is None else merge_cap}
        | {"nms_thresh": nms_thresh, "nms_inclusive": nms_inclusive}
    )
    if post_nms_top_n <= 0:
        spec = spec.model_copy(update={"post_nms_top_n": limits.MAX_ANCHORS})
    if merge_cap is None and (post_nms_top_n <= 0 or spec.iou_threshold is None):
        spec = spec.model_copy(update={"fpn_post_nms_top_n": limits.MAX_ANCHORS})
    return spec.model_copy(update={"given_coding": coding and replace(coding, min_side=spec.coding.min_side)})

"""Faster forms of the plain stages, for eager PyTorch on the CPU. Tests hold each to the plain one."""

from rpnkit.reference.tuned.masks import paste_masks
from rpnkit.reference.tuned.pooling import channels_last, multi_level_roi_align
from rpnkit.reference.tuned.proposals import propose, propose_for_image

__all__ = ["channels_last", "multi_level_roi_align", "paste_masks", "propose", "propose_for_image"]

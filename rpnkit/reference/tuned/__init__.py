"""Faster forms of the plain stages, for eager PyTorch on the CPU. Tests hold each to the plain one."""

from rpnkit.reference.pooling import multi_level_roi_align
from rpnkit.reference.tuned.masks import paste_masks

__all__ = ["multi_level_roi_align", "paste_masks"]

"""Faster forms of the plain stages, for eager PyTorch on the CPU. Tests hold each to the plain one."""

from rpnkit.reference.tuned.backend import tuned_backend
from rpnkit.reference.tuned.masks import paste_masks
from rpnkit.reference.tuned.proposals import propose, propose_for_image
from rpnkit.reference.tuned.suppression import suppress

__all__ = ["paste_masks", "propose", "propose_for_image", "suppress", "tuned_backend"]

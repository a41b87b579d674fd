"""Plain PyTorch on any device: the truth that every other backend is held to."""

from rpnkit.reference.detections import select_detections
from rpnkit.reference.detector import Detector, Stages
from rpnkit.reference.pooling import multi_level_roi_align
from rpnkit.reference.proposals import propose

__all__ = ["Detector", "Stages", "multi_level_roi_align", "propose", "select_detections"]

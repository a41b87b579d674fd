"""Which of mmdetection's detectors have an R-CNN's steps. This goes by the class, so nothing needs to be built."""

from mmdet.models.detectors import RPN, DetectionTransformer, SemiBaseDetector, SingleStageDetector, TwoStageDetector
from mmdet.models.detectors.single_stage_instance_seg import SingleStageInstanceSegmentor
from mmdet.models.mot import BaseMOTModel

from rpnkit.errors import InputError
from rpnkit.frameworks.live.refusals import PROPOSALS_ROUTE, refuse
from rpnkit.frameworks.models import ONE_STAGE_ADVICE

_QUERY_MODELS = ("SparseRCNN", "MaskFormer")  # which derive from the one-stage and two-stage classes all the same
_OTHER_SECOND_STAGES = {
    "HybridTaskCascade": "Hybrid Task Cascade (HTC), whose mask heads feed each other",
    "SCNet": "SCNet, whose heads share semantic and global features",
    "PointRend": "PointRend, which refines its masks point by point",
    "MaskScoringRCNN": "Mask Scoring R-CNN, which gives each mask a score of its own",
    "GridRCNN": "Grid R-CNN, which reads its boxes from heat maps",
    "CrowdDet": "CrowdDet, which finds several objects in each proposal",
}
_OTHER_DETECTORS = {
    "FastRCNN": "Fast R-CNN, which has no RPN",
    "TridentFasterRCNN": "TridentNet, which runs several branches as one batch",
    "TwoStagePanopticSegmentor": "panoptic segmentation",
}
_R_CNN_ADVICE = "Give a Faster, Mask or Cascade R-CNN, or export this model with mmdeploy."


def require_two_stage(kind: type, proposals_only: bool) -> None:
    """Refuse, by its name, a class of detector whose inference is not an R-CNN's."""
    name, ancestors = kind.__name__, [base.__name__ for base in kind.__mro__]
    if issubclass(kind, DetectionTransformer) or any(query in ancestors for query in _QUERY_MODELS):
        raise InputError(f"{name} is a query-based detector. {ONE_STAGE_ADVICE}")
    if issubclass(kind, SingleStageDetector | SingleStageInstanceSegmentor) and not issubclass(kind, RPN):
        raise InputError(f"{name} is a one-stage detector. {ONE_STAGE_ADVICE}")
    if issubclass(kind, BaseMOTModel):
        refuse(f"{name}, which is a tracker", "Give the detector that it follows objects with.")
    if issubclass(kind, SemiBaseDetector):
        refuse(f"{name}, which holds two detectors", "Return its `teacher` from a function, and give FILE.py:function.")
    if not issubclass(kind, TwoStageDetector | RPN):
        refuse(f"{name}, which is not a two-stage detector", _R_CNN_ADVICE)
    for ancestor in ancestors:
        if ancestor in _OTHER_DETECTORS:
            refuse(_OTHER_DETECTORS[ancestor], _R_CNN_ADVICE)
        if ancestor in _OTHER_SECOND_STAGES and not proposals_only:
            refuse(_OTHER_SECOND_STAGES[ancestor], PROPOSALS_ROUTE)

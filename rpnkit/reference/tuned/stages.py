"""A Detector's irregular stages in their tuned forms."""

from functools import partial

from torch import Tensor

from rpnkit.reference.detections import select_detections
from rpnkit.reference.detector import Stages
from rpnkit.reference.tuned.pooling import Pooling
from rpnkit.reference.tuned.proposals import propose
from rpnkit.reference.tuned.suppression import survivors


class TunedStages(Stages):
    """For CPU tensors that need no gradient. Make one for each batch: it keeps copies of the feature maps."""

    propose = staticmethod(propose)
    select_detections = staticmethod(partial(select_detections, survivors=survivors))

    def __init__(self) -> None:
        self.pool = Pooling()

    @staticmethod
    def pad(packed: Tensor, counts: Tensor, size: int) -> Tensor:
        if len(packed) == len(counts) * size:
            return packed.unflatten(0, (len(counts), size))
        return Stages.pad(packed, counts, size)

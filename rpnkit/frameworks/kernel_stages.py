"""A Detector's irregular stages as our Triton kernels."""

from torch import Tensor

from rpnkit import kernels
from rpnkit.reference import Stages
from rpnkit.reference.rows import real_rows


class KernelStages(Stages):
    """The heads see all N * R rows, padding included, so that no shape waits for the device."""

    propose = staticmethod(kernels.propose)
    pool = staticmethod(kernels.multi_level_roi_align)
    select_detections = staticmethod(kernels.select_detections)  # type: ignore[assignment]

    @staticmethod
    def pack(padded: Tensor, counts: Tensor) -> Tensor:
        return padded.flatten()

    @staticmethod
    def pad(packed: Tensor, counts: Tensor, size: int) -> Tensor:
        padded = packed.unflatten(0, (len(counts), size))
        return padded.where(real_rows(counts, size).reshape(len(counts), size, *[1] * (packed.ndim - 1)), 0)

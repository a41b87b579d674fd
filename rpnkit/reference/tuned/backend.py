"""The operations in their tuned forms."""

from functools import partial

from torch import Tensor

from rpnkit.reference import operations
from rpnkit.reference.detections import select_detections
from rpnkit.reference.rows import unpack_rows
from rpnkit.reference.tuned.pooling import Pooling
from rpnkit.reference.tuned.proposals import propose
from rpnkit.reference.tuned.suppression import suppress
from rpnkit.spec import Backend


def tuned_backend() -> Backend[operations.Entry]:
    """For CPU tensors that need no gradient. Make one for each batch: it keeps copies of the feature maps."""
    return Backend(
        "the tuned CPU backend",
        {
            **operations.REFERENCE.entries,
            "propose": operations.proposing(propose),
            "roi_align": operations.pooling(Pooling()),
            "pad_rows": operations.padding(_unpack_rows),
            "select_detections": operations.selecting(partial(select_detections, suppress=suppress)),
        },
    )


def _unpack_rows(packed: Tensor, counts: Tensor, size: int) -> Tensor:
    """With no padding to add, no copy is needed."""
    if len(packed) == len(counts) * size:
        return packed.unflatten(0, (len(counts), size))
    return unpack_rows(packed, counts, size)

"""The operations as our Triton kernels. The heads see all N * R rows, so that no shape waits for the device."""

from torch import Tensor

from rpnkit import kernels
from rpnkit.reference import operations
from rpnkit.reference.rows import real_rows
from rpnkit.spec import Backend


def _pack_all_rows(padded: Tensor, counts: Tensor) -> Tensor:
    return padded.flatten()


def _unpack_all_rows(packed: Tensor, counts: Tensor, size: int) -> Tensor:
    padded = packed.unflatten(0, (len(counts), size))
    return padded.where(real_rows(counts, size).reshape(len(counts), size, *[1] * (packed.ndim - 1)), 0)


KERNELS: Backend[operations.Entry] = Backend(
    "the backend of Triton kernels",
    {
        # These are a few elementwise operations on padded rows, which wait for nothing.
        **{name: operations.REFERENCE.entries[name] for name in ("refine_boxes", "class_scores")},
        "network": operations.run_network,
        "propose": operations.proposing(kernels.propose),
        "roi_align": operations.pooling(kernels.multi_level_roi_align),
        "pad_rows": operations.padding(_unpack_all_rows),
        "select_detections": operations.selecting(kernels.select_detections),
        "pick_class": operations.picking(_pack_all_rows, _unpack_all_rows),
    },
)

"""Loads and stores that are coalesced, and counts that are safe to address memory with.

If it cannot prove a tile's addresses consecutive, Triton 3.6 spreads a warp over the first axis, and later versions
over the last. Flattened, it is always the last, and a sum over the first axis needs no shuffle.
"""

import triton
import triton.language as tl


@triton.jit
def load_tile(pointers, mask, other):
    flat_mask = tl.reshape(tl.broadcast_to(mask, pointers.shape), [pointers.numel])
    return tl.reshape(tl.load(tl.reshape(pointers, [pointers.numel]), mask=flat_mask, other=other), pointers.shape)


@triton.jit
def load_count(pointers, capacity):
    """An earlier launch's counts, which are within `capacity` unless TensorRT is timing this launch alone."""
    return tl.minimum(tl.maximum(tl.load(pointers), 0), capacity)


@triton.jit
def store_tile(pointers, values, mask):
    flat_mask = tl.reshape(mask, [pointers.numel])
    tl.store(tl.reshape(pointers, [pointers.numel]), tl.reshape(values, [pointers.numel]), mask=flat_mask)

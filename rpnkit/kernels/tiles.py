"""Loads and stores of tiles whose addresses Triton cannot prove to be consecutive.

Given such a tile, Triton 3.6 spreads a warp over its first axis, and later versions over its last. Flattened, it is
always the last. So neighbouring threads touch neighbouring memory, and a sum over the first axis needs no shuffle.
"""

import triton
import triton.language as tl


@triton.jit
def load_tile(pointers, mask, other):
    flat_mask = tl.reshape(tl.broadcast_to(mask, pointers.shape), [pointers.numel])
    return tl.reshape(tl.load(tl.reshape(pointers, [pointers.numel]), mask=flat_mask, other=other), pointers.shape)


@triton.jit
def store_tile(pointers, values, mask):
    size: tl.constexpr = pointers.numel
    tl.store(tl.reshape(pointers, [size]), tl.reshape(values, [size]), mask=tl.reshape(mask, [size]))

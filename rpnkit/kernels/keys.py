"""Ranking with a fixed tie order, and without a sorting network.

A key is a positive int64: a float32 score as an ordered integer, then 31 bits of inverted index. So keys are distinct,
the larger is the better, and 0 is no key. A list's keys are dealt into segments, each packed and sorted by one program.
A key's rank is then the number of larger keys, found by a binary search of each segment.

Tiles are reduced along their first axis, which Triton keeps within a thread.
"""

import triton
import triton.language as tl

from rpnkit.kernels.tiles import load_tile, store_tile

_SIGN = tl.constexpr(-(2**31))
_LAST_INDEX = tl.constexpr(2**31 - 1)
_RUN = tl.constexpr(256)  # keys that are sorted by counting, one a thread
RANK_TILE = tl.constexpr(128)  # keys that a program ranks at a time


@triton.jit
def make_key(score, index):
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # -0 ties with +0
    ordered = (bits ^ ((bits >> 31) | _SIGN)).to(tl.uint32, bitcast=True)
    return (ordered.to(tl.int64) << 31) | (index ^ _LAST_INDEX)


@triton.jit
def split_key(key):
    """The score and the index."""
    ordered = (key >> 31).to(tl.int32)
    bits = ordered ^ (((ordered ^ -1) >> 31) | _SIGN)
    return bits.to(tl.float32, bitcast=True), (key.to(tl.int32) & _LAST_INDEX) ^ _LAST_INDEX


@triton.jit
def append_keys(segment, count, keys, chosen):
    """Pack the `chosen` of a 2-D tile of keys after the segment's first `count`, and return the new count."""
    hits = chosen.to(tl.int32)
    per_column = tl.sum(hits, 0)
    ends = count + tl.cumsum(per_column, 0)
    store_tile(segment + (ends[None, :] - tl.cumsum(hits, 0)), keys, chosen)
    return count + tl.sum(per_column, 0)


@triton.jit
def sort_keys(segment, count, ordered):
    """Copy the `count` keys that this program appended to `ordered`, best first. The segment is then scratch.

    Runs are sorted by counting, and nearly always there is one. More are merged in pairs, there and back.
    """
    tl.debug_barrier()  # other threads wrote the keys
    start = 0
    while start < count:
        own = start + tl.arange(0, _RUN)
        keys = tl.load(segment + own, mask=own < count, other=0)
        rank = tl.full([_RUN], 0, tl.int32)
        first = start
        while first < tl.minimum(start + _RUN, count):
            other = first + tl.arange(0, 32)[:, None]
            rank += tl.sum((tl.load(segment + other, mask=other < count, other=0) > keys[None, :]).to(tl.int32), 0)
            first += 32
        tl.store(ordered + start + rank, keys, mask=own < count)
        start += _RUN
    run = tl.full([], _RUN, tl.int32)
    while run < count:
        _merge_runs(ordered, segment, count, run)
        _merge_runs(segment, ordered, count, 2 * run)
        run *= 4


@triton.jit
def _merge_runs(source, target, count, run):
    """Sorted runs of `run` keys, a power of two, to runs twice as long."""
    tl.debug_barrier()  # other threads wrote the source, and read the target
    start = 0
    while start < count:
        own = start + tl.arange(0, 4 * _RUN)
        keys = tl.load(source + own, mask=own < count, other=0)
        partner = (own ^ run) & -run
        larger, step = tl.full([4 * _RUN], 0, tl.int32), run
        while step > 0:
            probe = larger + step
            found = tl.load(source + (partner + probe - 1), mask=(probe <= run) & (partner + probe <= count), other=0)
            larger = tl.where(found > keys, probe, larger)
            step >>= 1
        tl.store(target + ((own & (run ^ -1)) + larger), keys, mask=own < count)
        start += 4 * _RUN


@triton.jit
def rank_keys(ordered, capacity, counts, start, SEGMENTS: tl.constexpr):
    """RANK_TILE keys of the sorted segments, counted end to end from `start`, and their ranks among all.

    Segment s is `counts[s]` keys at `ordered + s * capacity`. Past the last key, the key is 0 and the rank the total.
    """
    position = start + tl.arange(0, RANK_TILE)
    passed = tl.cumsum(counts, 0)[:, None] <= position[None, :]
    segment = tl.sum(passed.to(tl.int32), 0)
    within = position - tl.sum(tl.where(passed, counts[:, None], 0), 0)
    keys = tl.load(ordered + (segment * capacity + within), mask=segment < SEGMENTS, other=0)

    before_first = tl.arange(0, SEGMENTS)[:, None] * capacity - 1
    larger = tl.full([SEGMENTS, RANK_TILE], 0, tl.int32)
    exponent = tl.max(counts, 0).to(tl.float32).to(tl.int32, bitcast=True) & 0x7F800000
    step = exponent.to(tl.float32, bitcast=True).to(tl.int32)  # the highest bit of the longest segment's count
    while step > 0:
        probe = larger + step
        found = load_tile(ordered + (before_first + probe), probe <= counts[:, None], 0)
        larger = tl.where(found > keys[None, :], probe, larger)
        step >>= 1
    return keys, tl.sum(larger, 0)

"""When an engine pools its boxes and runs their head a block of rows at a time. It never changes a result."""

import math

from rpnkit.spec.steps import Step

_MOST_POOLED_BYTES = 128 << 20  # an image. An FPN's box head takes 50 MB, and C4's 800 MB
_DETECTION_BLOCKS = 4  # of which a usual photo fills one or two


def block_rows(pooling: Step, rows: int, channels: int) -> int:
    """How many of an image's `rows` make one block, for a `roi_align` step on maps of `channels`."""
    blocks = blocks_for_memory(pooling, rows, channels)
    if "counts" in pooling.inputs:  # it pools the detections, whose rows are mostly padding
        blocks = max(blocks, _DETECTION_BLOCKS)
    return math.ceil(rows / blocks)


def blocks_for_memory(pooling: Step, rows: int, channels: int) -> int:
    pooled_bytes = 4 * rows * channels * pooling.spec.output_size**2
    return math.ceil(pooled_bytes / _MOST_POOLED_BYTES)

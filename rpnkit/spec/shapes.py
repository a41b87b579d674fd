"""The one check that head outputs fit a spec, shared by every backend."""

from collections.abc import Sequence

from rpnkit.errors import InputError
from rpnkit.spec import limits
from rpnkit.spec.proposals import ProposalSpec

Shape = Sequence[int]


def check_head_shapes(
    spec: ProposalSpec, objectness: Sequence[Shape], deltas: Sequence[Shape], image_sizes: Shape
) -> None:
    """Raise unless these are the shapes [N, A, H, W] and [N, 4A, H, W] of each level, and [N, 2]."""
    if not len(objectness) == len(deltas) == spec.levels:
        raise InputError(
            f"The spec has {spec.levels} levels, but there are {len(objectness)} objectness tensors "
            f"and {len(deltas)} of deltas."
        )
    if len(image_sizes) != 2 or image_sizes[1] != 2:
        raise InputError(f"image_sizes has shape {list(image_sizes)}, but must be [N, 2]: height, then width.")
    batch, anchors = image_sizes[0], 0
    if not 1 <= batch <= limits.MAX_BATCH:
        raise InputError(f"The batch has {batch} images, but must have 1 to {limits.MAX_BATCH}.")
    for level, per_cell in enumerate(spec.anchors_per_cell):
        scores, offsets = list(objectness[level]), list(deltas[level])
        for name, shape, channels in (("objectness", scores, per_cell), ("deltas", offsets, 4 * per_cell)):
            if len(shape) != 4 or shape[:2] != [batch, channels] or 0 in shape:
                channels_last = len(shape) == 4 and shape[1] != channels and shape[3] == channels
                two_class = name == "objectness" and shape[1:2] == [2 * channels]
                raise InputError(
                    f"{name}_{level} has shape {shape}, but must be [{batch}, {channels}, H, W], for {batch} "
                    f"image(s) and {per_cell} anchors a cell."
                    + (" It looks channels-last: transpose it with (0, 3, 1, 2)." if channels_last else "")
                    + (" For a two-class softmax, give foreground minus background." if two_class else "")
                )
        if scores[2:] != offsets[2:]:
            hint = " If they are channels-last, transpose them." if offsets[3] == 4 * scores[3] else ""
            raise InputError(f"objectness_{level} has the grid {scores[2:]}, but deltas_{level} {offsets[2:]}.{hint}")
        anchors += per_cell * scores[2] * scores[3]
    if anchors > limits.MAX_ANCHORS:
        raise InputError(f"An image has {anchors:,} anchors. The limit is {limits.MAX_ANCHORS:,}.")

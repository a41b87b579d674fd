"""The checks that head outputs fit a spec, shared by every backend."""

from collections.abc import Sequence

from rpnkit.errors import InputError
from rpnkit.spec import limits
from rpnkit.spec.proposals import ProposalSpec

Shape = Sequence[int]

_USUAL_PADDING = 32  # torchvision pads each side to a multiple of this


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


def check_padding(spec: ProposalSpec, objectness: Sequence[Shape], image_sizes: Sequence[Shape]) -> None:
    """Raise if the anchors depend on a padded size that these heads leave in doubt.

    A backend that is not given that size takes the first level's grid times its stride. An unpadded image that is
    a few pixels off has the same grids, but other anchors.

    Args:
        objectness: each level's shape [N, A, H, W], which `check_head_shapes` has passed.
        image_sizes: each image's height and width.
    """
    if not spec.rules.strides_from_grid:
        return
    stride, multiple = spec.strides[0], min(spec.strides[-1], _USUAL_PADDING)
    assumed = [cells * stride for cells in objectness[0][2:]]
    largest = [int(max(sides)) for sides in zip(*image_sizes, strict=True)]
    axes = list(zip(largest, assumed, strict=True))
    looks_padded = all(side <= whole and whole % multiple == 0 for side, whole in axes)
    # Convolutions with no padding lose a cell or two, so the image may also be larger than the grid.
    may_be_unpadded = all(whole - stride < side <= whole + 2 * stride for side, whole in axes)
    anchors_differ = any(
        cells > 1 and side // cells != whole // cells
        for shape in objectness
        for cells, (side, whole) in zip(shape[2:], axes, strict=True)
    )
    if may_be_unpadded and anchors_differ and not looks_padded:
        raise InputError(
            f"These heads may be of an unpadded {largest[0]}x{largest[1]} image or of a {assumed[0]}x{assumed[1]} one, "
            f"and {spec.dialect} places other anchors for each. Pad the network's input to a multiple of "
            f"{_USUAL_PADDING}, or give its size: `images` to Proposals, or `padded_size` to propose."
        )

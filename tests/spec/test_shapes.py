import pytest

from rpnkit.errors import InputError
from rpnkit.spec.shapes import check_padding
from support.cases import small_spec

PYRAMID = small_spec(strides=[4, 8, 16, 32, 64], anchor_sizes=[[32], [64], [128], [256], [512]])


def heads(spec, height, width):
    return [(1, 3, -(-height // stride), -(-width // stride)) for stride in spec.strides]


@pytest.mark.parametrize("size", [(597, 509), (250, 333), (600, 509), (597, 512)])
def test_heads_of_an_unpadded_image_are_refused_where_its_anchors_would_differ(size):
    with pytest.raises(InputError, match=f"unpadded {size[0]}x{size[1]} .* multiple of 32"):
        check_padding(PYRAMID, heads(PYRAMID, *size), [(100, 100), size])
    check_padding(PYRAMID.replace(dialect="detectron2"), heads(PYRAMID, *size), [size])


@pytest.mark.parametrize(
    ("size", "padded"),
    [((597, 509), (608, 512)), ((797, 1342), (800, 1344)), ((252, 332), (252, 332)), ((500, 400), (600, 500))],
)
def test_heads_of_a_padded_image_or_of_whole_cells_pass(size, padded):
    check_padding(PYRAMID, heads(PYRAMID, *padded), [size])


def test_a_grid_that_lost_cells_is_refused_where_its_anchors_would_differ():
    spec = small_spec(strides=[16], anchor_sizes=[[32]])
    check_padding(spec, [(1, 3, 49, 49)], [(800, 800)])  # 800 // 49 is still 16
    with pytest.raises(InputError, match="224x224"):
        check_padding(spec, [(1, 3, 13, 13)], [(224, 224)])

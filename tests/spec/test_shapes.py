import pytest
import torch
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import AnchorGenerator, RegionProposalNetwork

from rpnkit import reference, runtime
from rpnkit.errors import InputError
from rpnkit.export import Proposals
from rpnkit.reference import tuned
from rpnkit.spec.shapes import check_padding
from support.cases import hard_case, small_spec
from support.models import exported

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


def test_each_backend_refuses_such_heads_unless_it_is_given_the_size():
    case = hard_case(small_spec(), "plain", size=(597, 509), batch=1)
    case.image_sizes[0] = torch.tensor([597, 509])
    with runtime.load(exported(case.spec)) as model:
        for propose in (
            lambda: reference.propose(case.spec, *case.inputs),
            lambda: tuned.propose(case.spec, *case.inputs),
            lambda: Proposals(case.spec)(*case.inputs),
            lambda: model.infer(case.feeds),
        ):
            with pytest.raises(InputError, match="unpadded 597x509"):
                propose()
    images = ImageList(torch.empty(1, 3, 597, 509), [(597, 509)])
    anchors = AnchorGenerator(case.spec.anchor_sizes, case.spec.ratios_per_level)
    counts = {"testing": case.spec.pre_nms_top_n}, {"testing": case.spec.output_size}
    rpn = RegionProposalNetwork(anchors, lambda _: case.inputs[:2], 0.7, 0.3, 1, 0.5, *counts, case.spec.nms_thresh)
    rpn.min_size = case.spec.min_size
    [expected], _ = rpn.eval()(images, dict(enumerate(case.objectness)))
    boxes, _, _ = Proposals(case.spec)(*case.inputs, images.tensors)
    torch.testing.assert_close(boxes[0], expected, rtol=0, atol=1e-3)

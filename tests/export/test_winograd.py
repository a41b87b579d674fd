"""The rewrite of wide convolutions, on graphs written by hand. The plain operator is the reference."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx_ir.passes.common import InlinePass
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.ops import FrozenBatchNorm2d

from rpnkit import runtime
from rpnkit.export import to_onnx
from rpnkit.export.norms import fold_norms
from rpnkit.export.upsampling import upsample_channels_last
from rpnkit.export.winograd import add_winograd_bodies, rewriting
from rpnkit.export.winograd.transforms import TILES, transforms
from rpnkit.runtime.formats.bodies import select_bodies, stage_calls
from support import seeded
from support.comparing import assert_match, coco_photos, from_runtime
from support.models import session
from support.tiny import predict

WIDTH = 128
SAME = "<pads = [1, 1, 1, 1]>"
JOIN = "y = Concat <axis = 1> (p, q)"
# Of outputs with a deviation of 1. A wrong tap, tile or border is off by about 0.3.
ROUNDING = 2e-4
WEIGHTS = {
    "w": (WIDTH, WIDTH, 3, 3),
    "w2": (WIDTH, WIDTH, 3, 3),
    "grouped": (WIDTH, WIDTH // 2, 3, 3),
    "narrow": (32, WIDTH, 3, 3),
    "point": (3, WIDTH, 1, 1),
    "point2": (12, WIDTH, 1, 1),
    "b": (WIDTH,),
    "b3": (3,),
    "b12": (12,),
    "gain": (1, WIDTH, 1, 1),
    "shift": (1, WIDTH, 1, 1),
}


def graph_of(nodes, sides="H, W"):
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 18, "rpnkit" : 1]>'
        f"network (float[N, {WIDTH}, {sides}] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}"
    )
    random = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        values = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) if shape[0] > 1 else 1)
        if any(name in node.input for node in proto.graph.node):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto))


def rewritten(nodes, sides="H, W"):
    model = graph_of(nodes, sides)
    fold_norms(model)
    add_winograd_bodies(model)
    upsample_channels_last(model)
    return model


def run(model, *batches):
    loaded = session(ir.to_proto(model).SerializeToString())
    return [loaded.run(None, {"x": batch})[0] for batch in batches]


def maps(batch, height, width):
    return np.random.default_rng(1).standard_normal((batch, WIDTH, height, width), np.float32)


def assert_same_outputs(nodes, shapes, calls, sides="H, W"):
    model, batches = rewritten(nodes, sides), [maps(*shape) for shape in shapes]
    assert len(stage_calls(model)) == calls
    for actual, expected in zip(run(model, *batches), run(graph_of(nodes, sides), *batches), strict=True):
        np.testing.assert_allclose(actual, expected, atol=ROUNDING, rtol=0)


@pytest.mark.parametrize("tile", TILES)
def test_the_transforms_give_a_tile_s_convolution(tile):
    random = np.random.default_rng(tile)
    kernel, patch = random.standard_normal((3, 3)), random.standard_normal((tile + 2, tile + 2))
    matrices = transforms(tile)
    actual = matrices.outputs @ ((matrices.kernel @ kernel.ravel()) * (matrices.inputs @ patch.ravel()))
    expected = (np.lib.stride_tricks.sliding_window_view(patch, (3, 3)) * kernel).sum((2, 3))
    np.testing.assert_allclose(actual, expected.ravel(), atol=ROUNDING)


def test_a_narrow_layer_gets_the_tile_that_rounds_least():
    assert f"winograd_kernel_{min(TILES)}" in rewritten(f"y = Conv {SAME} (x, w, b)").graph.initializers


@pytest.mark.parametrize("large_tiles_from", [WIDTH, 2 * WIDTH])
def test_any_size_and_batch_give_the_plain_result(large_tiles_from, monkeypatch):
    monkeypatch.setattr(rewriting, "_FEWEST_CHANNELS_FOR_LARGE_TILES", large_tiles_from)
    too_small_to_tile, with_partial_tiles, in_several_rounds = [(1, 1, 1), (2, 5, 9)], [(1, 1, 131)], [(3, 55, 61)]
    shapes = too_small_to_tile + with_partial_tiles + in_several_rounds
    assert_same_outputs(f"y = Conv {SAME} (x, w, b)", shapes, calls=1)


@pytest.mark.parametrize("side", [7, 14])
def test_a_head_gives_the_plain_result_on_any_number_of_rows(side):
    nodes = f"a = Conv {SAME} (x, w) r = Relu (a) y = Conv {SAME} (r, w2, b)"
    assert_same_outputs(nodes, [(rows, side, side) for rows in (1, 81)], calls=2, sides=f"{side}, {side}")


@pytest.mark.parametrize(
    ("nodes", "calls"),
    [
        (f"a = Conv {SAME} (x, w) m = Mul (a, gain) s = Add (m, shift) y = Relu (s)", 1),
        (f"a = Conv {SAME} (x, w) n = InstanceNormalization (a, b, b) y = Relu (n)", 1),
        (f"a = Conv {SAME} (x, w) r = Relu (a) y = Add (a, r)", 1),
        (f"a = Conv {SAME} (x, w) m = Mul (a, gain) c = Conv {SAME} (x, w) y = Add (m, c)", 2),
        (f"a = Conv {SAME} (x, w) p = Conv (a, point) q = Conv (a, point2) y = Concat <axis = 1> (p, q)", 1),
        (f"a = Conv {SAME} (x, w) p = Conv (a, point) q = Conv (a, point2) y = Concat <axis = 1> (p, q, a)", 1),
        (f"y = Conv {SAME} (x, w) p = Conv (y, point) q = Conv (y, point2)", 1),
        (f"a = Conv {SAME} (x, w) p = Conv (a, point) late = Relu (b12) q = Conv (a, point2, late) {JOIN}", 1),
        ("y = Conv <pads = [1, 1, 1, 1], group = 2> (x, grouped)", 0),
        ("y = Conv <pads = [1, 1, 1, 1], dilations = [2, 2]> (x, w)", 0),
        ("y = Conv <pads = [1, 1, 1, 1], strides = [1, 2]> (x, w)", 0),
        ("y = Conv <pads = [1, 1, 0, 0]> (x, w)", 0),
        (f"y = Conv {SAME} (x, narrow)", 0),
    ],
    ids=[
        "frozen-norm",
        "group-norm",
        "read-before-relu",
        "shared",
        "rpn-head",
        "hidden-map-read-too",
        "hidden-map-returned",
        "computed-bias",
        "grouped",
        "dilated",
        "strided",
        "uneven-pads",
        "narrow",
    ],
)
def test_only_plain_wide_convolutions_are_rewritten_whatever_is_around_them(nodes, calls):
    assert_same_outputs(nodes, [(2, 26, 31)], calls)


RPN_HEAD = f"""a = Conv {SAME} (x, w, b) r = Relu (a) p = Conv (r, point, b3) q = Conv (r, point2, b12)
    y = Concat <axis = 1> (p, q)"""
TOP_DOWN = f"""coarse = MaxPool <kernel_shape = [1, 1], strides = [2, 2]> (x) sizes = Shape (x)
    up = Resize <mode = "nearest", nearest_mode = "floor", coordinate_transformation_mode = "%s"> (coarse, , , sizes)
    total = Add (x, up) y = Conv {SAME} (total, w, b)"""


def test_an_rpn_head_gives_the_plain_result_on_small_and_large_maps():
    assert_same_outputs(RPN_HEAD, [(2, 5, 9), (3, 55, 61)], calls=1)


@pytest.mark.parametrize(("coordinates", "calls"), [("asymmetric", 2), ("half_pixel", 1)])
def test_an_fpn_s_top_down_path_gives_the_plain_result_on_even_and_odd_sides(coordinates, calls):
    assert_same_outputs(TOP_DOWN % coordinates, [(2, 26, 31), (1, 1, 1), (3, 7, 4)], calls)


def test_a_resize_that_is_not_of_maps_is_left_alone():
    nodes = f"""line = ReduceMean <keepdims = 0> (x, first) sizes = Shape <start = 1> (x)
        up = Resize <mode = "nearest", nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">
            (line, , , sizes)
        total = Add (x, up) y = Conv {SAME} (total, w, b)"""
    assert_same_outputs("first = Constant <value_ints = [0]> () " + nodes, [(2, 26, 31)], calls=1)


@pytest.mark.slow
@pytest.mark.usefixtures("cpu_bodies_only")
def test_a_resnet_with_an_fpn_gets_every_rewrite_and_keeps_its_boxes(tmp_path):
    torch.manual_seed(0)
    channels = {"in_channels_list": [256, 512], "out_channels": WIDTH}
    resnet = ResNet(Bottleneck, [1, 1, 1, 1], norm_layer=FrozenBatchNorm2d)
    backbone = BackboneWithFPN(resnet, {"layer1": "0", "layer2": "1"}, **channels)
    anchors = AnchorGenerator(((32,), (64,), (128,)), ((0.5, 1.0, 2.0),) * 3)
    model = seeded.spread(FasterRCNN(backbone, 4, 256, 448, rpn_anchor_generator=anchors).eval())
    to_onnx(model, path := tmp_path / "model.onnx")
    called = {node.op_type for node in onnx.load(path).graph.node}
    assert called >= {"Bands_cut", "Bands_join", "Convolution_0", "Upsample_nearest"}
    with runtime.load(path) as exported:
        photos = coco_photos()[:2]
        assert_match([from_runtime(found) for found in exported.detect(photos)], predict(model, photos), pixels=0.05)


@pytest.mark.parametrize("nodes", [RPN_HEAD, TOP_DOWN % "asymmetric"], ids=["rpn-head", "top-down"])
def test_a_gpu_gets_the_same_operators_around_the_convolution(nodes):
    model = rewritten(nodes)
    select_bodies(model, "cuda")
    InlinePass()(model)
    assert [node.op_type for node in model.graph] == [node.op_type for node in graph_of(nodes).graph]
    np.testing.assert_array_equal(run(model, maps(1, 26, 31)), run(graph_of(nodes), maps(1, 26, 31)))


def test_an_image_s_result_does_not_depend_on_its_batch():
    batch = maps(3, 55, 61)
    together, alone = run(rewritten(f"y = Conv {SAME} (x, w, b)"), batch, batch[1:2])
    np.testing.assert_array_equal(together[1:2], alone)


def test_a_gpu_gets_the_plain_operator():
    nodes, batch = f"a = Conv {SAME} (x, w, b) y = Relu (a)", maps(1, 26, 31)
    model = rewritten(nodes)
    select_bodies(model, "cuda")
    (call,) = stage_calls(model)
    assert [node.op_type for node in model.functions[call.op_identifier()]] == ["Conv", "Relu"]
    np.testing.assert_array_equal(run(model, batch), run(graph_of(nodes), batch))

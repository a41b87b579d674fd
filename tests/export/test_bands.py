"""Bottleneck blocks in bands of rows, on graphs written by hand. The graph before the pass is the reference."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx_ir.passes.common import InlinePass

from rpnkit.export.bands import run_bottlenecks_in_bands
from rpnkit.runtime.formats.bodies import select_bodies, stage_calls
from support.models import session

WEIGHTS = {
    "stem": (16, 3, 7, 7),
    "widen": (32, 16, 1, 1),
    "widen2": (32, 16, 1, 1),
    "narrow": (16, 32, 1, 1),
    "square": (32, 32, 1, 1),
    "gate": (1, 32, 1, 1),
    "spatial": (16, 16, 3, 3),
}
STEM = """
    s = Conv <pads = [3, 3, 3, 3], strides = [2, 2]> (images, stem)
    pooled = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (s)
    h = Conv <pads = [1, 1, 1, 1]> (pooled, spatial) e = Conv (h, widen) shortcut = Conv (pooled, widen2)
    total = Add (e, shortcut) level_4 = Relu (total)
"""
HALVING_BLOCK = """
    n{0} = Conv (level_{0}, narrow) r{0} = Relu (n{0})
    h{0} = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (r{0}, spatial) e{0} = Conv (h{0}, widen)
    shortcut{0} = Conv <strides = [2, 2]> (level_{0}, square) total{0} = Add (e{0}, shortcut{0})
    level_{1} = Relu (total{0})
"""
RESNET = STEM + "".join(HALVING_BLOCK.format(stride, 2 * stride) for stride in (4, 8, 16))
LEVELS = ["level_4", "level_8", "level_16", "level_32"]
# In bands of 16 rows, of 32 in a batch, in one band, too wide for any band, with no band that divides, and tiny.
SHAPES = [(1, 80, 700), (3, 96, 1100), (2, 64, 48), (1, 32, 3100), (2, 72, 1001), (1, 1, 1)]


def graph_of(nodes, outputs):
    results = ", ".join(f"float[?, ?, ?, ?] {name}" for name in outputs)
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 18, "rpnkit" : 1]>'
        f"network (float[N, 3, H, W] images) => ({results}) {{ {nodes} }}"
    )
    random = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        values = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    return ir.from_proto(proto)


def banded(nodes, outputs):
    model = graph_of(nodes, outputs)
    run_bottlenecks_in_bands(model)
    return model


def run(model, names, shape):
    images = np.random.default_rng(1).standard_normal((shape[0], 3, *shape[1:]), np.float32)
    return session(ir.to_proto(model).SerializeToString()).run(names, {"images": images})


def assert_same_outputs(model, nodes, outputs, shape):
    expected = run(graph_of(nodes, outputs), outputs, shape)
    for actual, wanted in zip(run(model, outputs, shape), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5, rtol=0)  # only the order of a residual sum differs


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_level_keeps_its_name_and_values_at_any_size(shape):
    assert_same_outputs(banded(RESNET, LEVELS), RESNET, LEVELS, shape)


@pytest.mark.parametrize(("shape", "bands"), [((1, 800, 1344), 25), ((3, 80, 700), 15), ((2, 72, 1001), 2)])
def test_an_image_is_cut_into_the_tallest_small_bands_that_divide_it(shape, bands):
    model = banded(STEM, ["level_4"])
    model.graph.outputs.append(ir.convenience.create_value_mapping(model.graph)["total"])
    assert len(run(model, ["total"], shape)[0]) == bands


@pytest.mark.parametrize(
    "ending",
    [
        "g = GlobalAveragePool (level_4) context = Conv (g, square) y = Add (level_4, context)",
        "g = Conv (level_4, gate) p = Conv (level_4, square) sum = Add (g, p) y = Conv (sum, square)",
        "m = MaxPool <kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1> (level_4) y = Conv (m, square)",
        "y = Conv <pads = [1, 1, 1, 1]> (level_4, square)",
        "y = Conv <strides = [3, 3]> (level_4, square)",
        "y = Conv <strides = [2, 1]> (level_4, square)",
        "twice = Concat <axis = 0> (level_4, level_4) p = Conv (twice, square) q = Conv (p, square) y = Add (p, q)",
    ],
    ids=["broadcast", "one-channel", "ceil-mode", "padded", "stride-3", "uneven-strides", "another-batch"],
)
def test_what_needs_the_whole_map_gets_it(ending):
    model = banded(STEM + ending, ["y"])
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert_same_outputs(model, STEM + ending, ["y"], (2, 80, 700))


def test_a_block_with_no_bottleneck_is_left_alone():
    basic_block = STEM.replace("Add (e, shortcut)", "Add (h, pooled)")
    assert not stage_calls(banded(basic_block, ["level_4"]))


def test_onnx_runtime_merges_the_sums_into_the_convolutions(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    model = banded(STEM + HALVING_BLOCK.format(4, 8), ["level_8"])
    onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"])
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    assert sum("Conv" in node.op_type and len(node.input) == 4 for node in nodes) == 2  # the fourth is the shortcut


def test_a_gpu_gets_the_same_operators():
    model = banded(RESNET, LEVELS)
    select_bodies(model, "cuda")
    assert_same_outputs(model, RESNET, LEVELS, (2, 80, 700))
    InlinePass()(model)
    operators = [node.op_type for node in model.graph if node.op_type != "Identity"]
    assert operators == [node.op_type for node in graph_of(RESNET, LEVELS).graph]

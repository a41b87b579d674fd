"""The short cuts through PyTorch's exporter leave the answers as they are."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from rpnkit.export.pointwise_shapes import PointwiseShapes
from rpnkit.export.single_trace import capture
from rpnkit.export.tracing import OPSET, trace

pytestmark = pytest.mark.filterwarnings("ignore")

EXAMPLE = (torch.zeros(2, 4, 5, 7), (0, 2, 3))


def assert_gives_the_same(model, function):
    maps = torch.randn(3, 4, 6, 9, generator=torch.Generator().manual_seed(0))
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    (actual,) = session.run(None, {"maps": maps.numpy()})
    np.testing.assert_allclose(actual, function(maps).detach().numpy(), atol=1e-5, strict=True)


class OrdinaryNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.dropout = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4, eps=0.1), nn.Dropout()
        for tensor in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(tensor, 0.5, 2)
        self.enlarge = nn.Sequential(nn.ConvTranspose2d(4, 4, 2, 2), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2))
        kinds = (nn.LeakyReLU, nn.Hardswish, nn.SiLU, nn.ReLU6, nn.Hardsigmoid)
        self.activations = nn.Sequential(*(kind(inplace=True) for kind in kinds))

    def forward(self, maps):
        hidden = self.norm(self.conv(maps))
        hidden += maps
        hidden *= 2
        hidden = self.activations(hidden) - (maps > 0).long()
        return self.enlarge(self.dropout(hidden.relu_())).transpose(2, 3).contiguous().flatten(3)


def test_an_ordinary_network_is_traced_once_and_gets_the_exporters_own_operators(monkeypatch):
    network = OrdinaryNetwork().eval()
    axes = (dict.fromkeys(EXAMPLE[1], torch.export.Dim.AUTO),)
    expected = torch.onnx.export(network, EXAMPLE[:1], dynamic_shapes=axes, opset_version=OPSET, verbose=False).model
    monkeypatch.setattr(ExportedProgram, "run_decompositions", None)
    model = trace(network, [EXAMPLE], ["maps"])
    assert Counter(node.op_type for node in model.graph) == Counter(node.op_type for node in expected.graph)
    assert_gives_the_same(model, network)


def test_a_network_with_an_unusual_operator_is_traced_again():
    network = OrdinaryNetwork().eval()

    def forward(maps):
        turned = (1 - maps).transpose(1, 3)
        flat = turned.contiguous().view(-1) + turned.reshape_as(maps).view(-1)
        return torch.cat([flat, network(maps).narrow(1, -1, 1).flatten()])

    whole = nn.Sequential(network)
    whole.forward = forward
    assert_gives_the_same(trace(whole, [EXAMPLE], ["maps"]), whole)


def test_one_tensor_may_be_flattened_twice():
    def forward(maps):
        return torch.cat([maps.flatten(1).sum(1), maps.flatten(1).amax(1), maps.flatten(0, 2).sum(1)])

    assert_gives_the_same(trace(forward, [EXAMPLE], ["maps"]), forward)


@pytest.mark.parametrize(
    "function",
    [
        lambda maps: nn.functional.batch_norm(maps, None, None, training=True),
        lambda maps: nn.functional.dropout(maps, 1.0, training=True),
        lambda maps: torch.rsub(maps, 1, alpha=3),
    ],
    ids=["own-statistics", "active-dropout", "scaled-subtraction"],
)
def test_an_operator_keeps_its_name_where_its_synonym_would_differ(function):
    module = nn.Module()
    module.forward = function
    expected, program = torch.export.export(module, EXAMPLE[:1]), capture(module, EXAMPLE[:1], None)
    assert [node.target for node in program.graph.nodes] == [node.target for node in expected.graph.nodes]


def write_through_a_view(maps):
    copy = maps + 1
    copy[:, :2].relu_()
    return copy


def write_under_a_view(maps):
    copy = maps + 1
    view = copy.transpose(2, 3)
    copy.relu_()
    return view * 2


def write_through_an_idle_cast(maps):
    copy = maps + 1
    copy.to(torch.float32)[:, :2].relu_()
    return copy


def write_after_a_block(maps):
    with torch.autocast("cpu", enabled=False):
        copy = maps + 1
        view = copy[:, :2]
    return torch.cat([copy.relu_(), view], 1)


def write_inside_a_block(maps):
    copy = maps + 1
    same = copy.to(torch.float32)
    with torch.autocast("cpu", enabled=False):
        same[:, :2].relu_()
    return copy * 2


def write_a_wider_type(maps):
    return (maps + 1).add_(maps.double())


@pytest.mark.parametrize(
    "function",
    [
        write_through_a_view,
        write_under_a_view,
        write_through_an_idle_cast,
        write_after_a_block,
        write_inside_a_block,
        write_a_wider_type,
    ],
)
def test_a_write_in_place_keeps_all_its_effects(function):
    assert_gives_the_same(trace(function, [EXAMPLE], ["maps"]), function)


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows / 2,
        lambda rows: rows * rows.shape[0],
        lambda rows: rows.clamp(0.5, rows.shape[1]),
        lambda rows: rows.int() + rows.sum(),  # a scalar tensor does not widen the type
        lambda rows: rows.int() + rows[:, :1],
        lambda rows: torch.where(rows[:, None, :1] > 0, rows[:1, :, None], 0.5),
        lambda rows: rows + torch.arange(5),  # a symbolic size meets a fixed one
    ],
)
def test_an_elementwise_result_has_the_shape_and_type_that_it_has_in_eager_mode(function):
    rows = torch.zeros(3, 5, dtype=torch.int64)
    expected = function(rows)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        symbolic = mode.from_tensor(rows, static_shapes=False)
        with PointwiseShapes():
            actual = function(symbolic)
    assert (actual.dtype, [int(size) for size in actual.shape]) == (expected.dtype, list(expected.shape))

import json

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rpnkit.errors import InputError
from rpnkit.export import Proposals, to_onnx
from rpnkit.spec import DIALECTS, ModelSpec
from support.cases import (
    BUNDLED,
    HARD_KINDS,
    ROOT,
    SAMPLE,
    any_size_case,
    assert_same_proposals,
    golden_names,
    hard_case,
    read_case,
    shared,
    small_spec,
)
from support.models import exported, exported_for_cpu, session

QUICK = ("torchvision", "maskrcnn-benchmark", "py-faster-rcnn")


def check(case, **options):
    assert_same_proposals(session(exported(case.spec, **options)).run(None, case.feeds), case.expected)


@pytest.mark.parametrize("path", [BUNDLED[1], BUNDLED[-1], SAMPLE], ids=lambda path: path.stem)
def test_stock_onnx_runtime_returns_the_frameworks_boxes(path):
    check(read_case(path))


@pytest.mark.slow
@pytest.mark.parametrize("name", golden_names())
def test_every_upstream_case_matches(name):
    case = read_case(shared(f"golden/{name}"))
    assert_same_proposals(session(exported_for_cpu(case.spec)).run(None, case.feeds), case.expected)


@pytest.mark.parametrize("dialect", [d if d in QUICK else pytest.param(d, marks=pytest.mark.slow) for d in DIALECTS])
def test_hard_inputs_give_the_references_boxes_at_any_size(dialect):
    spec = small_spec(dialect)
    model = session(exported(spec))

    @settings(max_examples=80)
    @given(st.sampled_from(HARD_KINDS), st.integers(0, 999), st.integers(3, 30), st.integers(3, 30), st.integers(1, 4))
    def matches(kind, seed, rows, columns, batch):
        case = any_size_case(spec, kind, seed, (8 * rows, 8 * columns), batch)
        assert_same_proposals(model.run(None, case.feeds), case.expected)

    matches()


UNUSUAL = {
    "large-k": small_spec(pre_nms_top_n=6000, post_nms_top_n=5500, fpn_post_nms_top_n=5500),
    "no-top-k": small_spec(
        "mmdetection", pre_nms_top_n=0, min_size=-1, box_weights=[10, 10, 5, 5], box_means=[0.1, 0, 0, 0.2]
    ),
    "no-nms": small_spec("maskrcnn-benchmark", nms_thresh=0, aspect_ratios=[[1], [0.5, 2], [1, 2, 3]]),
    "few-survive": small_spec(nms_thresh=0.05, score_thresh=0.6, anchor_offset=0.5, pre_nms_top_n=400),
}


@pytest.mark.slow
@pytest.mark.parametrize("spec", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_settings_match(spec):
    for kind in ("ties", "empty-then-full"):
        check(hard_case(spec, kind, size=(448, 448)))


def test_the_file_is_standard_operators_with_its_spec_and_no_trace_of_this_machine():
    spec, path = small_spec(), exported(small_spec())
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node] == ["SelectCandidates", "SuppressLevels", "MergeLevels"]
    assert {node.domain for function in model.functions for node in function.node} == {""}
    assert ModelSpec.from_dict(json.loads(model.metadata_props[0].value)).proposals == spec
    assert str(ROOT).encode() not in path.read_bytes() and b"site-packages" not in path.read_bytes()


@pytest.mark.slow
def test_float16_heads_keep_float32_box_arithmetic():
    case = hard_case(small_spec(), "saturated", size=(1024, 2048))  # areas and coordinates that float16 cannot hold
    case.objectness, case.deltas = [t.half() for t in case.objectness], [t.half() for t in case.deltas]
    check(case, precision="fp16")


def test_the_module_is_right_in_eager_mode():
    case = read_case(BUNDLED[0])
    assert_same_proposals(Proposals(case.spec)(*case.inputs), case.upstream)


class OwnNetwork(nn.Module):
    def __init__(self, spec):
        super().__init__()
        torch.manual_seed(0)
        self.levels = nn.ModuleList(nn.Conv2d(3, 15, stride, stride) for stride in spec.strides)
        self.dropout, self.proposals = nn.Dropout(), Proposals(spec)

    def forward(self, images, image_sizes):
        heads = [self.dropout(level(images)) for level in self.levels]
        return self.proposals([t[:, :3] for t in heads], [t[:, 3:] for t in heads], image_sizes)


def check_own_network(network, path):
    images, sizes = torch.randn(3, 3, 96, 160), torch.tensor([[96, 160], [70, 90], [33, 150]], dtype=torch.int32)
    with torch.no_grad():
        expected = network.eval()(images, sizes)
    boxes, scores, counts = session(path).run(None, {"images": images.numpy(), "image_sizes": sizes.numpy()})
    np.testing.assert_array_equal(counts, expected[2])
    np.testing.assert_allclose(boxes, expected[0], atol=2e-3)  # the convolutions sum in another order
    np.testing.assert_allclose(scores, expected[1], atol=1e-5)


def test_your_own_network_exports_whole_and_is_left_in_its_mode(tmp_path):
    network = OwnNetwork(small_spec("mmdetection"))
    assert to_onnx(network, tmp_path / "own.onnx").kind == "proposer"
    assert network.training
    check_own_network(network, tmp_path / "own.onnx")


@pytest.mark.slow
def test_pytorchs_own_exporter_takes_the_module_too(tmp_path):
    network, auto = OwnNetwork(small_spec()).eval(), torch.export.Dim.AUTO
    example = (torch.zeros(2, 3, 128, 192), torch.ones(2, 2, dtype=torch.int32))
    shapes = ({0: auto, 2: auto, 3: auto}, {0: auto})
    torch.onnx.export(network, example, tmp_path / "own.onnx", dynamo=True, dynamic_shapes=shapes, verbose=False)
    check_own_network(network, tmp_path / "own.onnx")


def test_a_head_that_does_not_fit_its_spec_is_named_and_the_old_file_stays(tmp_path):
    (path := tmp_path / "own.onnx").write_text("old")
    with pytest.raises(InputError, match="objectness_0 has shape"):
        to_onnx(OwnNetwork(small_spec(aspect_ratios=[1])), path)
    assert path.read_text() == "old"

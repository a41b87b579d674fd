"""Each lowered graph against the reference, with plugin nodes as interpreted kernels and through TensorRT's layer."""

from importlib.util import find_spec

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from rpnkit.errors import InputError
from rpnkit.export import Proposals, to_onnx
from rpnkit.plugins.lowerings import LOWERINGS, lower, refusal
from rpnkit.plugins.nodes import plugin_launches
from rpnkit.runtime import read_spec
from rpnkit.spec import DIALECTS, DOMAIN, ModelSpec
from support.cases import (
    BUNDLED,
    HARD_KINDS,
    any_size_case,
    assert_same_proposals,
    hard_case,
    missing,
    read_case,
    small_spec,
)
from support.models import exported, exported_detector, exported_seeded, session
from tests.kernels.worker import compiling_apart, interpreting
from tests.plugins.detectors import assert_same_detections, photo_feeds
from tests.plugins.graphs import lowered, run_interpreted
from tests.plugins.vendor_layer import run_through_tensorrt_layer

slow = pytest.mark.slow
CHAIN = ["group_maxima", "lower_bound", "gather_anchors", "rank_anchors", "mark_overlaps", "resolve_overlaps"]


def interpreted(path, lowering, feeds):
    return interpreting(run_interpreted, path, lowering, feeds)


def through_tensorrt(path, lowering, feeds):
    return with_kernel_names(path, lowering, feeds)[0]


def with_kernel_names(path, lowering, feeds):
    if not find_spec("tensorrt_lean"):
        missing("needs tensorrt-lean")
    return compiling_apart(run_through_tensorrt_layer, path, lowering, feeds)


def check(run, lowering, cases, **options):
    """Every case has one spec. A lowering that cannot be exact for it must refuse."""
    path = exported(cases[0].spec, **options)
    if lowering == "merge" and cases[0].spec.iou_threshold and (cases[0].spec.top_k or 10**9) > 5000:
        with pytest.raises(InputError, match=r"looks at 5,000\. Use --lowering fused or --lowering plain"):
            lowered(path, lowering)
        return
    for case, outputs in zip(cases, run(path, lowering, [case.feeds for case in cases]), strict=True):
        assert_same_proposals(outputs, case.expected)


@slow
@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("path", BUNDLED, ids=lambda path: path.stem)
def test_each_dialect_gives_its_frameworks_boxes(path, lowering):
    check(interpreted, lowering, [read_case(path)])


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_an_empty_frame_and_a_full_one_give_the_references_boxes(lowering):
    check(interpreted, lowering, [hard_case(small_spec(), "empty-then-full")])


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("dialect", [d if d == "torchvision" else pytest.param(d, marks=slow) for d in DIALECTS])
def test_hard_inputs_give_the_references_boxes_at_any_size(dialect, lowering):
    random = np.random.default_rng(list(DIALECTS).index(dialect))
    cases = [
        any_size_case(small_spec(dialect), kind, seed, (8 * random.integers(1, 40, 2)).tolist(), 1 + seed % 3)
        for seed, kind in enumerate(HARD_KINDS)
    ]
    check(through_tensorrt, lowering, cases)


@slow
@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("top_k", [4000, 6000])
def test_k_above_3840_and_above_5000_is_exact_or_refused(top_k, lowering):
    spec = small_spec(pre_nms_top_n=top_k, post_nms_top_n=top_k - 500, fpn_post_nms_top_n=top_k - 500)
    check(through_tensorrt, lowering, [hard_case(spec, "ties", size=(384, 384), batch=1)])
    if not refusal(read_spec(exported(spec)), lowering):
        nodes = lowered(exported(spec), lowering).graph.all_nodes()
        sizes = [ir.convenience.get_const_tensor(node.inputs[1]) for node in nodes if node.op_type == "TopK"]
        assert all(size.numpy().item() <= 3840 for size in sizes)


@slow
@pytest.mark.parametrize("lowering", LOWERINGS)
def test_float16_heads_keep_float32_box_arithmetic(lowering):
    case = hard_case(small_spec(), "saturated", size=(1024, 2048), batch=1)
    case.objectness, case.deltas = [t.half() for t in case.objectness], [t.half() for t in case.deltas]
    check(through_tensorrt, lowering, [case], precision="fp16")


@slow
def test_the_fused_plugins_read_float16_heads_with_no_cast():
    graph = lowered(exported(small_spec(), precision="fp16"), "fused").graph
    assert [node.op_type for node in graph if node.domain != DOMAIN] == ["Constant"]


def test_fused_is_seven_launches_and_merge_is_two():
    path, feeds = exported(small_spec()), [hard_case(small_spec(), "tiny").feeds]
    assert with_kernel_names(path, "fused", feeds)[1] == [*CHAIN, "merge_levels"]
    assert with_kernel_names(path, "merge", feeds)[1] == ["keep_scored", "merge_levels"]


@pytest.mark.parametrize(
    ("lowering", "absent"),
    [
        ("fused", {"NonMaxSuppression", "NonZero", "Loop", "If", "TopK", "RoiAlign"}),  # so a CUDA graph can hold it
        ("merge", {"NonZero", "Loop", "RoiAlign"}),
        ("plain", {"NonMaxSuppression", "NonZero", "RoiAlign"}),
    ],
)
@pytest.mark.parametrize("export", [lambda: exported(small_spec()), exported_seeded])
def test_a_lowered_graph_is_flat_and_valid_with_the_same_interface(export, lowering, absent):
    model = lowered(export(), lowering)
    onnx.checker.check_model(ir.to_proto(model))
    assert not model.functions and not absent & {node.op_type for node in model.graph.all_nodes()}
    assert any(node.domain == DOMAIN for node in model.graph) == (lowering != "plain")
    assert [value.name for value in model.graph.inputs] == read_spec(export()).input_names
    assert [value.name for value in model.graph.outputs] == read_spec(export()).output_names


@slow
@pytest.mark.parametrize("lowering", LOWERINGS)
def test_a_whole_detector_gives_its_exported_files_detections(lowering):
    path, feeds = exported_detector(), photo_feeds(exported_detector())
    (outputs,) = through_tensorrt(path, lowering, [feeds])
    assert_same_detections(outputs, session(path).run(None, feeds))


@slow
def test_a_float16_detectors_plugins_read_its_networks_outputs_with_no_cast():
    path = exported_detector(precision="fp16")
    launches, types = plugin_launches(read_spec(path)), {}
    for node in lowered(path, "fused").graph:
        if node.domain == DOMAIN:
            types |= zip(launches[node.op_type].input_names, (value.dtype for value in node.inputs), strict=True)
    assert {types[name] for name in ("objectness_0", "deltas_4", "features_3")} == {ir.DataType.FLOAT16}
    assert types["proposals"] == types["candidate_boxes"] == ir.DataType.FLOAT


class OwnNetwork(nn.Module):
    def __init__(self, spec, gives_images):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.proposals, self.gives_images = nn.Conv2d(3, 15, 8, 8), Proposals(spec), gives_images

    def forward(self, images, image_sizes):
        head = self.head(images)
        return self.proposals([head[:, :3]], [head[:, 3:]], image_sizes, images if self.gives_images else None)


@slow
@pytest.mark.parametrize("gives_images", [False, True])
def test_your_own_network_lowers_whether_or_not_it_passes_its_images(gives_images, tmp_path):
    to_onnx(OwnNetwork(small_spec(strides=[8], anchor_sizes=[[32]]), gives_images), path := tmp_path / "own.onnx")
    images = np.random.default_rng(0).standard_normal((2, 3, 39, 47), np.float32)  # anchors 9 apart, or else 8
    feeds = {"images": images, "image_sizes": np.int32([[39, 47], [30, 40]])}
    assert_same_proposals(through_tensorrt(path, "fused", [feeds])[0], session(path).run(None, feeds))


def test_a_flattened_file_and_an_unknown_lowering_are_refused_by_name():
    path = exported(small_spec())
    with pytest.raises(InputError, match="Export it without --inline"):
        lower(lowered(path, "plain"), read_spec(path), "fused")
    with pytest.raises(InputError, match="Did you mean 'fused'"):
        lowered(path, "fuse")


def test_merge_is_refused_only_above_5000_candidates():
    specs = [ModelSpec(kind="postprocessor", proposals=small_spec(pre_nms_top_n=k)) for k in (5000, 5001)]
    assert [refusal(spec, "merge") is None for spec in specs] == [True, False]

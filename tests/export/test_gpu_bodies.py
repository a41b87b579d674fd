"""Every graph that a file can give, with the operators behaving as the CUDA provider's do."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx_ir.passes import common as passes

from rpnkit import runtime
from rpnkit.frameworks import adapt
from rpnkit.plugins.lowerings import lower
from rpnkit.runtime.formats.bodies import select_variants, serialize_for
from rpnkit.spec import DIALECTS
from support import comparing, seeded
from support.cases import HARD_KINDS, SAMPLE, assert_same_proposals, hard_case, read_case, small_detector, small_spec
from support.cuda_provider import emulated_session
from support.models import exported, exported_detector, exported_seeded, session

slow = pytest.mark.slow
GRAPHS = ("cpu", "cuda", "merge", "plain")


def flat(path, graph):
    """One of GRAPHS. `merge` is that lowering's standard layers, with the plain bodies where it has plugins."""
    if graph == "plain":
        return lower(ir.load(path), runtime.read_spec(path), "plain")
    model = ir.from_proto(onnx.load_from_string(serialize_for(path, "cuda" if graph == "cuda" else "cpu")))
    if graph == "merge":
        select_variants(model, ("_native", "_plain", "_gpu"))
    return passes.InlinePass()(model).model


def on_the_provider(path, graph):
    return emulated_session(flat(path, graph), ties=graph == "cuda")


def nodes_of(model, op_type):
    return [node for node in model.graph.all_nodes() if node.op_type == op_type]


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_thousand_proposals_are_the_references_on_small_and_large_images(graph):
    sample = read_case(SAMPLE)
    model, spec = on_the_provider(exported(sample.spec), graph), sample.spec
    cases = [
        sample,
        hard_case(spec, "plain", size=(64, 96)),  # fewer anchors than K on all levels but the first
        hard_case(spec, "tiny"),
        hard_case(spec, "empty-then-full"),
        hard_case(spec, "ties", size=(800, 1344), batch=1),  # ties across many chunks
    ]
    for case in cases:
        assert_same_proposals(model.run(None, case.feeds), case.expected)


@pytest.mark.parametrize("dialect", [d if d == "torchvision" else pytest.param(d, marks=slow) for d in DIALECTS])
@pytest.mark.parametrize("graph", GRAPHS)
def test_hard_inputs_give_the_references_boxes_in_every_dialect(graph, dialect):
    spec = small_spec(dialect)
    model = on_the_provider(exported(spec), graph)
    for seed, kind in enumerate(HARD_KINDS):
        case = hard_case(spec, kind, seed, (32 + 32 * seed, 256 - 32 * (seed % 4)), 1 + seed % 3)
        assert_same_proposals(model.run(None, case.feeds), case.expected)


@slow
@pytest.mark.parametrize("graph", ["cpu", "cuda", "plain"])
def test_k_above_what_tensorrt_ranks_at_once_is_exact(graph):
    spec = small_spec(pre_nms_top_n=6000, post_nms_top_n=5500, fpn_post_nms_top_n=5500)
    model = on_the_provider(exported(spec), graph)
    for case in (hard_case(spec, "ties", size=(384, 384), batch=1), hard_case(spec, "tiny")):
        assert_same_proposals(model.run(None, case.feeds), case.expected)


@pytest.mark.parametrize("graph", ["cpu", "cuda"])
def test_the_lowest_finite_logit_is_still_a_candidate(graph):
    case = hard_case(small_spec(), "tiny")
    case.objectness = [torch.full_like(logits, torch.finfo(torch.float32).min) for logits in case.objectness]
    path = exported(case.spec)
    model = on_the_provider(path, graph) if graph == "cuda" else session(path)
    assert case.expected[2].all()
    assert_same_proposals(model.run(None, case.feeds), case.expected)


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_detector_gives_the_references_detections_however_few(graph):
    model, detector = on_the_provider(exported_seeded(), graph), adapt(seeded.mask_rcnn())
    recipe, counts = detector.spec.preprocess, []
    pixels = (seeded.photo(192, 256) * recipe.pixel_scale - recipe.mean) / recipe.std
    images = np.float32([pixels, pixels[::-1]]).transpose(0, 3, 1, 2).copy()
    # Boxes are clipped to the image, so a small one leaves few, and one with no width leaves none.
    for sizes in (np.int32([[192, 256], [3, 3]]), np.int32([[192, 0], [192, 0]])):
        boxes, scores, labels, found, masks = model.run(None, {"images": images, "image_sizes": sizes})
        with torch.no_grad():
            expected = detector(torch.from_numpy(images), torch.from_numpy(sizes))
        np.testing.assert_array_equal(found, expected[3])
        np.testing.assert_array_equal(labels, expected[2])
        # The networks sum in another order.
        np.testing.assert_allclose(boxes, expected[0], rtol=0, atol=1e-2)
        np.testing.assert_allclose(scores, expected[1], rtol=0, atol=1e-4)
        np.testing.assert_allclose(masks, expected[4], rtol=0, atol=1e-3)
        counts += found.tolist()
    assert counts[0] == detector.spec.detections.max_detections > counts[1] > counts[2] == 0


@slow
def test_the_trained_detectors_cuda_bodies_match_torchvision_on_real_photos():
    path, original = exported_detector(), small_detector().mask_rcnn().eval()
    model, spec = on_the_provider(path, "cuda"), runtime.read_spec(path)
    actual, expected = [], []
    for photo in comparing.coco_photos():
        (batch,) = runtime.preprocess(spec, [photo])
        outputs = dict(zip(spec.output_names, model.run(None, batch.inputs), strict=True))
        actual.append(comparing.from_runtime(runtime.postprocess(spec, batch, outputs)[0]))
        with torch.no_grad():
            (found,) = original([torch.from_numpy(photo).permute(2, 0, 1) / 255])
        expected.append(comparing.found(found["boxes"], found["scores"], found["labels"], found["masks"][:, 0] > 0.5))
    comparing.assert_match(actual, expected)


def test_the_cuda_bodies_have_no_loop_and_wait_about_once_a_level():
    model = flat(exported_seeded(), "cuda")
    assert not nodes_of(model, "Loop") and not nodes_of(model, "If")
    assert len(nodes_of(model, "NonMaxSuppression")) == 2
    # Each pooling finds its real rows and those of 4 levels; then the classes present, and the masks' rows.
    assert len(nodes_of(model, "NonZero")) == 2 * (1 + 4) + 2
    assert {node.inputs[0].dtype for node in nodes_of(model, "TopK")} == {ir.DataType.DOUBLE}


@pytest.mark.parametrize("graph", ["merge", "plain"])
def test_tensorrt_gets_no_cumulative_sum_and_never_two_writes_to_one_slot(graph):
    model = flat(exported_seeded(), graph)
    assert not nodes_of(model, "CumSum")
    for scatter in nodes_of(model, "ScatterElements"):
        _fail_on_repeated_or_no_indices(scatter)
    passes.NameFixPass()(model)
    run, images = session(ir.to_proto(model).SerializeToString()).run, torch.randn(2, 3, 64, 96).numpy()
    assert run(None, {"images": images, "image_sizes": np.int32([[64, 96], [3, 3]])})[3].all()
    assert not run(None, {"images": images, "image_sizes": np.int32([[64, 0], [64, 0]])})[3].any()


def _fail_on_repeated_or_no_indices(scatter):
    """Adds 0 to the indices, from a table that is read out of bounds unless the most writes to a slot are 1."""

    def add(op_type, *inputs, **attributes):
        scatter.prepend(node := ir.node(op_type, inputs, attributes))
        return node.outputs[0]

    data, indices, _ = scatter.inputs
    zeros, ones = (
        add("ConstantOfShape", add("Shape", like), value=ir.tensor(np.int64([fill])))
        for like, fill in ((data, 0), (indices, 1))
    )
    writes = add("ScatterElements", zeros, indices, ones, axis=scatter.attributes.get_int("axis", 0), reduction="add")
    excess = add("Abs", add("Sub", add("ReduceMax", writes, keepdims=0), add("Constant", value_int=1)))
    zero = add("Gather", add("Constant", value_ints=[0]), excess)
    scatter.replace_input_with(1, add("Add", indices, zero))


def test_a_gpu_ranks_a_large_level_in_chunks_side_by_side():
    model = flat(exported(read_case(SAMPLE).spec), "plain")
    ranked = [node.inputs[0] for node in model.graph if node.op_type == "TopK"]
    model.graph.outputs[:] = ranked
    case = hard_case(read_case(SAMPLE).spec, "plain", size=(800, 1344), batch=1)
    widths = [scores.shape[-1] for scores in session(ir.to_proto(model).SerializeToString()).run(None, case.feeds)]
    assert case.objectness[0].numel() > 200_000 and max(widths) <= 4 * 4096


def test_a_loop_that_stacks_its_results_has_a_trip_count():
    loops = nodes_of(flat(exported_seeded(), "cpu"), "Loop")
    stacking = [loop for loop in loops if len(loop.outputs) > len(loop.inputs) - 2]
    assert len(stacking) == 2 and all(loop.inputs[0] is not None for loop in stacking)

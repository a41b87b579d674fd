import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rpnkit.kernels.proposals import proposal_chain
from rpnkit.spec import DIALECTS, head_names
from support.cases import (
    BUNDLED,
    HARD_KINDS,
    SAMPLE,
    any_size_case,
    golden_names,
    hard_case,
    read_case,
    shared,
    small_spec,
)
from support.kernel_jobs import Job, proposing
from tests.kernels.backends import backends, emulated, interpreted

slow = pytest.mark.slow
QUICK = ("torchvision", "py-faster-rcnn")


def quick_or_slow(name, value):
    return pytest.param(value, id=name, marks=[] if name.split("--")[0] in QUICK else slow)


def check(run, job):
    job.check(run(job))


@backends(interpreted, emulated)
@pytest.mark.parametrize("path", [quick_or_slow(path.stem, path) for path in BUNDLED])
def test_each_dialect_gives_its_frameworks_boxes(run, path):
    check(run, proposing(read_case(path)))


@backends(without=[interpreted])
@pytest.mark.parametrize(
    "name", ["tf-faster-rcnn--c4-huge-deltas", "py-faster-rcnn--c4", "mmdetection--min-size-clamp"]
)
def test_upstream_cases_that_overflow_or_fail_the_size_test_match(run, name):
    check(run, proposing(read_case(shared(f"golden/{name}.safetensors"))))


@backends(without=[interpreted, emulated])
@pytest.mark.parametrize("name", golden_names())
def test_every_upstream_case_matches(run, name):
    check(run, proposing(read_case(shared(f"golden/{name}"))))


@backends(emulated, without=[interpreted])
def test_real_float16_heads_give_the_references_boxes(run):
    check(run, proposing(read_case(SAMPLE), torch.float16))


@backends(without=[interpreted])
def test_a_batch_of_real_heads_at_800x1344_gives_the_references_boxes(run):
    cases = [read_case(path) for path in sorted(shared("heads").glob("0*.safetensors"))[:2]]
    objectness = [torch.cat(level) for level in zip(*(case.objectness for case in cases), strict=True)]
    deltas = [torch.cat(level) for level in zip(*(case.deltas for case in cases), strict=True)]
    check(run, Job("propose", cases[0].spec, (objectness, deltas, torch.cat([case.image_sizes for case in cases]))))


@backends(interpreted, emulated)
@pytest.mark.parametrize("kind", HARD_KINDS)
def test_each_kind_of_hard_input_gives_the_references_boxes(run, kind):
    check(run, proposing(hard_case(small_spec(), kind)))


@backends(emulated)
@pytest.mark.parametrize("dialect", [quick_or_slow(dialect, dialect) for dialect in DIALECTS])
def test_hard_inputs_give_the_references_boxes_at_any_size(run, dialect):
    @settings(max_examples={interpreted: 2, emulated: 4}.get(run, 50))
    @given(st.integers(0, 9999))
    def matches(seed):
        random = np.random.default_rng([seed, list(DIALECTS).index(dialect)])
        size, batch = (8 * random.integers(1, 60, 2)).tolist(), int(random.integers(1, 4))
        check(run, proposing(any_size_case(small_spec(dialect), random.choice(HARD_KINDS), seed, size, batch)))

    matches()


@backends()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_heads_of_any_float_type_keep_float32_box_arithmetic(run, dtype):
    spec = small_spec(strides=[64, 128, 256], anchor_sizes=[[256], [512], [1024]])  # areas past float16's range
    check(run, proposing(hard_case(spec, "saturated", size=(1024, 2048), batch=1), dtype))


@backends(emulated)
@pytest.mark.parametrize(("top_k", "cap"), [pytest.param(4000, 300, marks=slow), (6000, 300)])
def test_k_may_pass_tensorrts_limits_of_3840_and_5000(run, top_k, cap):
    spec = small_spec("tf-faster-rcnn", pre_nms_top_n=top_k, post_nms_top_n=cap, fpn_post_nms_top_n=cap)
    check(run, proposing(hard_case(spec, "ties", size=(448, 448), batch=1)))


@backends(emulated)
def test_nms_reads_past_its_head_while_too_few_boxes_survive(run):
    spec = small_spec("tf-faster-rcnn-graph", nms_thresh=0.05, post_nms_top_n=250, fpn_post_nms_top_n=250)
    job = proposing(hard_case(spec, "ties", size=(320, 320), batch=1))
    job.check(result := run(job))
    assert 0 < result[2].item() < 250  # so all 4,800 anchors were read, where the head is 1,024


@backends(without=[interpreted])
@pytest.mark.parametrize(
    "spec",
    [
        small_spec("tf-faster-rcnn-graph", anchor_sizes=[[32, 64, 128]], post_nms_top_n=300, fpn_post_nms_top_n=300),
        small_spec(pre_nms_top_n=12000, post_nms_top_n=500, fpn_post_nms_top_n=500),
        small_spec("mmdetection", pre_nms_top_n=0, min_size=-1, box_weights=[10, 10, 5, 5], box_means=[0.1, 0, 0, 0.2]),
        small_spec("maskrcnn-benchmark", nms_thresh=0, aspect_ratios=[[1], [0.5, 2], [1, 2, 3]]),
        small_spec(nms_thresh=0, score_thresh=0.6, anchor_offset=0.5, pre_nms_top_n=1, fpn_post_nms_top_n=1),
        small_spec("py-faster-rcnn", nms_thresh=1, nms_inclusive=True, min_size=40),
    ],
    ids=["37800-into-nms", "k-12000", "no-top-k", "no-nms", "k-1", "most-too-small"],
)
def test_unusual_settings_match(run, spec):
    check(run, proposing(any_size_case(spec, "ties", seed=0, size=(400, 672), batch=1)))


@backends()
def test_the_top_k_is_exact_when_the_best_anchors_share_a_few_groups(run):
    case = hard_case(small_spec(strides=[4], anchor_sizes=[[16]], aspect_ratios=[1]), "plain", size=(1024, 1024))
    case.objectness[0].view(2, -1, 4096)[:, :, :70] += 20  # one segment then takes more keys than one sorted run
    check(run, proposing(case))


@backends()
def test_anchor_steps_follow_a_padded_size_that_is_no_multiple_of_the_stride(run):
    case = hard_case(small_spec(), "plain", size=(250, 333), batch=1)
    check(run, Job("propose", case.spec, (*case.inputs, (250, 333))))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_memory_is_no_more_than_linear_in_the_anchors(dialect):
    spec = small_spec(dialect, pre_nms_top_n=6000, post_nms_top_n=300, fpn_post_nms_top_n=300)

    def scratch_bytes(side):
        grids = [(1, 3, side // stride, side // stride) for stride in spec.strides]
        shapes, total = dict(zip(head_names(spec.levels), 2 * grids, strict=True)), 0
        for launch in proposal_chain(spec, False):
            for (name, dtype), shape in zip(launch.output_types.items(), launch.geometry(shapes).shapes, strict=True):
                shapes[name], total = shape, total + math.prod(shape) * np.dtype(dtype).itemsize
        return total

    assert scratch_bytes(1024) < 8 << 20
    assert scratch_bytes(10 * 1024) <= 100 * scratch_bytes(1024)

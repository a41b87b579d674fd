import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models.detection.roi_heads import paste_masks_in_image

from rpnkit import reference
from rpnkit.reference import masks, tuned
from rpnkit.reference.tuned.pooling import Pooling
from rpnkit.reference.tuned.suppression import plain_survivors, survivors
from rpnkit.spec import DIALECTS, DetectionSpec, RoiAlignSpec
from support.cases import HARD_KINDS, SAMPLE, SHARED, hard_case, read_case, small_spec

TOP_K_FIRST = [name for name, rules in DIALECTS.items() if rules.top_k == "first"]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def random_boxes(count, seed, extent=200.0, side=60.0):
    random = torch.Generator().manual_seed(seed)
    low = torch.rand(count, 2, generator=random) * extent
    return torch.cat([low, low + torch.rand(count, 2, generator=random) * side], 1)


@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize("dialect", TOP_K_FIRST)
def test_proposals_are_the_references(dialect, kind):
    for seed, changes in enumerate([{}, {"post_nms_top_n": 7, "score_thresh": 0.4}, {"nms_thresh": 0}]):
        case = hard_case(small_spec(dialect, **changes), kind, seed)
        torch.testing.assert_close(tuned.propose(case.spec, *case.inputs), case.expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("k", [100, 1000, 6000])
def test_proposals_from_real_head_outputs_are_the_references(k):
    for path in [SAMPLE, *sorted(SHARED.glob("heads/0*"))]:
        case = read_case(path)
        spec = case.spec.replace(pre_nms_top_n=k, post_nms_top_n=k // 2, fpn_post_nms_top_n=k // 2)
        actual, expected = (propose(spec, *case.inputs) for propose in (tuned.propose, reference.propose))
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)  # exp differs in a vector's last lanes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_heads_may_be_of_any_float_type_and_channels_last(dtype):
    case = hard_case(small_spec(), "plain")
    heads = [[t.to(dtype, memory_format=torch.channels_last) for t in part] for part in case.inputs[:2]]
    actual, expected = (propose(case.spec, *heads, case.image_sizes) for propose in (tuned.propose, reference.propose))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@settings(max_examples=300)
@given(
    seed=st.integers(0, 1 << 30),
    count=st.sampled_from([1, 2, 40, 700]),
    groups=st.sampled_from([1, 3, 1203]),
    extent=st.sampled_from([0.0, 6.0, 60.0, 600.0]),
    grid=st.sampled_from([None, 1, 8]),  # on a grid, boxes coincide, are empty, and meet the threshold exactly
    place=st.sampled_from([(1, 0), (1e-4, 1000), (300, 0)]),
    threshold=st.sampled_from([None, 0, 0.01, 0.25, 0.5, 0.699999988079071, 1]),
    cap=st.sampled_from([5, 1000]),
)
def test_comparing_only_near_boxes_keeps_the_same_ones(seed, count, groups, extent, grid, place, threshold, cap):
    boxes = random_boxes(count, seed, extent)
    boxes = (boxes if grid is None else (boxes / grid).round()) * place[0] + place[1]
    # Squared, so that one call has both crowded groups and sparse ones.
    members = (torch.rand(count, generator=torch.Generator().manual_seed(seed)) ** 2 * groups).long()
    inputs = (boxes, members, torch.arange(count)[:: 1 + seed % 2], threshold, cap)
    assert_identical(survivors(*inputs), plain_survivors(*inputs))


def test_a_long_chain_of_overlaps_keeps_every_other_box():
    boxes = torch.tensor([0.0, 0, 100, 100]) + torch.arange(1001)[:, None] * torch.tensor([20, 0, 20, 0])
    assert_identical(
        survivors(boxes, torch.zeros(1001).long(), torch.arange(1001), 0.5, 1001), torch.arange(0, 1001, 2)
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("counts", [(150, 90), (1, 0), (0, 0)])  # with few boxes, a map is not worth transposing
@pytest.mark.parametrize(("aligned", "sampling_ratio"), [(False, 2), (True, 0), (False, 0), (True, 3)])
@pytest.mark.parametrize("channels", [1, 5])
def test_pooling_is_the_references(channels, aligned, sampling_ratio, counts, layout):
    fields = {"dialect": "detectron2", "features": [0, 1, 2], "strides": [4, 8, 16], "canonical_size": 160}
    spec = RoiAlignSpec.from_dict(fields | {"output_size": 3, "sampling_ratio": sampling_ratio, "aligned": aligned})
    torch.manual_seed(0)
    features = [torch.randn(2, channels, 260 // s, 330 // s).contiguous(memory_format=layout) for s in spec.strides]
    boxes = random_boxes(300, 0, 320, 250).view(2, 150, 4) - 30  # over every border
    boxes[0, 5:7] = torch.tensor([[9.0, 9, 9, 9], [0, 40, 330, 41]])
    pool = Pooling()
    for one in (spec, spec.replace(output_size=7)):  # the second call finds the maps transposed
        inputs = (one, features, boxes, torch.tensor(counts))
        torch.testing.assert_close(pool(*inputs), reference.multi_level_roi_align(*inputs), rtol=0, atol=1e-4)


@pytest.mark.parametrize("classes", [1, 80, 1203])
def test_detections_are_the_references(classes):
    torch.manual_seed(0)
    spec = DetectionSpec.from_dict({"dialect": "torchvision", "num_classes": classes, "score_thresh": 0.01})
    logits = torch.randn(2, 200, classes + 1) + 4 * torch.randn(classes + 1)
    inputs = (random_boxes(400, 0, 40).view(2, 200, 4), torch.tensor([200, 30]), logits)
    inputs += (torch.randn(2, 200, 4 * classes + 4), torch.tensor([[90, 80], [100, 100]]))
    expected = reference.select_detections(spec, *inputs)
    assert expected[3].min() > 0
    assert_identical(reference.select_detections(spec, *inputs, tuned.suppress), expected)


@pytest.mark.parametrize("count", [0, 40])
@pytest.mark.parametrize("rule", ["resize", "sample"])
def test_pasting_inside_the_boxes_is_pasting_everywhere(rule, count):
    torch.manual_seed(0)
    inputs = (rule, torch.rand(count, 28, 28), random_boxes(count, 1, 110, 90) - 20, (97, 131))
    everywhere = masks.paste_masks(*inputs)
    torch.testing.assert_close(tuned.paste_masks(*inputs), everywhere, rtol=0, atol=1e-5)
    decided = (everywhere - 0.5).abs() > 1e-5
    assert_identical(tuned.paste_masks(*inputs, 0.5)[decided], (everywhere >= 0.5)[decided])


def test_pasted_masks_are_torchvisions():
    torch.manual_seed(0)
    small, boxes = torch.rand(40, 28, 28), random_boxes(40, 2, 97, 60).clamp(max=97)
    expected = paste_masks_in_image(small[:, None], boxes, (97, 131))[:, 0]
    torch.testing.assert_close(tuned.paste_masks("resize", small, boxes, (97, 131)), expected, rtol=0, atol=1e-5)

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rpnkit import reference
from rpnkit.errors import InputError
from rpnkit.reference.ranking import best_first
from rpnkit.spec import DIALECTS
from support.cases import (
    BUNDLED,
    HARD_KINDS,
    assert_same_proposals,
    golden_names,
    hard_case,
    read_case,
    shared,
    small_spec,
)
from tests.reference import naive


@pytest.mark.parametrize("path", BUNDLED, ids=lambda path: path.stem)
def test_the_reference_returns_each_frameworks_boxes(path):
    case = read_case(path)
    assert_same_proposals(reference.propose(case.spec, *case.inputs), case.upstream)


@pytest.mark.parametrize("name", golden_names())
def test_the_reference_matches_every_upstream_case(name):
    case = read_case(shared(f"golden/{name}"))
    assert_same_proposals(reference.propose(case.spec, *case.inputs), case.upstream)


@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_reference_agrees_with_a_loop_over_single_boxes(dialect, kind):
    case = hard_case(small_spec(dialect), kind, seed=1, size=(64, 96))
    assert_same_proposals(reference.propose(case.spec, *case.inputs), naive.propose(case.spec, *case.inputs))


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([0.0, -0.0, 1.0, 2.5, -3.0, torch.inf, -torch.inf, torch.nan]), min_size=1, max_size=80),
    st.integers(1, 12),
)
def test_ranking_is_a_stable_sort_without_nan(values, k):
    expected = sorted((i for i, value in enumerate(values) if value > -torch.inf), key=lambda i: -values[i])
    assert best_first(torch.tensor(values), k).tolist() == expected[:k]


def two_anchors(dialect, **changes):
    """Two 12 x 12 boxes, 4 pixels apart and inside the image: their IoU is exactly 1/2."""
    spec = small_spec(dialect, strides=[4], anchor_sizes=[[12]], aspect_ratios=[1], **changes)
    logits = torch.full((1, 1, 8, 8), -torch.inf)
    logits[0, 0, 3, 3:5] = torch.tensor([2.0, 1.0])
    return int(reference.propose(spec, [logits], [torch.zeros(1, 4, 8, 8)], torch.tensor([[32, 32]]))[2])


@pytest.mark.parametrize(
    ("dialect", "changes", "count"),
    [
        ("torchvision", {"nms_thresh": 0.5}, 2),
        ("torchvision", {"nms_thresh": 0.5, "nms_inclusive": True}, 1),
        ("torchvision", {"min_size": 12}, 2),
        ("detectron2", {"min_size": 12}, 0),
        ("torchvision", {"score_thresh": 0.8}, 1),
        ("maskrcnn-benchmark", {"nms_thresh": 0, "post_nms_top_n": 1}, 2),
    ],
)
def test_each_comparison_falls_on_its_frameworks_side(dialect, changes, count):
    assert two_anchors(dialect, **changes) == count


def test_channels_last_heads_are_named_as_such():
    case = hard_case(small_spec(), "plain")
    with pytest.raises(InputError, match=r"objectness_0 .* channels-last"):
        reference.propose(case.spec, [t.permute(0, 2, 3, 1) for t in case.objectness], case.deltas, case.image_sizes)

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rpnkit.evaluate.parity.exact import compare_proposals
from rpnkit.evaluate.parity.expectations import expect_proposals
from rpnkit.evaluate.parity.matching import Rows, malformation
from rpnkit.evaluate.parity.replay import Candidates, Replay
from rpnkit.spec import DIALECTS, ModelSpec
from support.cases import HARD_KINDS, SAMPLE, hard_case, read_case, small_spec
from tests.evaluate.parity.tampering import WRONG_ROWS, changed, taken

seeds, dialects = st.integers(0, 10_000), st.sampled_from(list(DIALECTS))


def answer(case, spec=None):
    expected, candidates = expect_proposals(spec or case.spec, case.feeds)
    return expected[-1], candidates[-1]


def compare(case, found, any_tie_order=False):
    expected, candidates = answer(case)
    return compare_proposals("image", case.spec, candidates, expected, found, any_tie_order)


def in_another_tie_order(case, seed):
    """Whole-number logits, nudged by less than a score can show, so that their ties break at random."""
    random, exact = torch.Generator().manual_seed(seed), case.objectness
    case.objectness = [t + 2e-5 * torch.rand(t.shape, generator=random) for t in exact]
    found, case.objectness = answer(case)[0], exact
    return found


@settings(max_examples=120)
@given(dialects, st.sampled_from(HARD_KINDS), seeds, st.booleans())
def test_the_references_own_output_replays(dialect, kind, seed, any_tie_order):
    case = hard_case(small_spec(dialect), kind, seed)
    expected, candidates = answer(case)
    assert Replay(case.spec, candidates, expected, any_tie_order).run() is None


@settings(max_examples=120)
@given(dialects, st.sampled_from(["ties", "all-equal"]), seeds, st.sampled_from([5, 40, 200]))
def test_another_tie_order_is_excused_only_for_a_backend_that_loses_it(dialect, kind, seed, cap):
    case = hard_case(small_spec(dialect, post_nms_top_n=min(cap, 40), fpn_post_nms_top_n=cap), kind, seed)
    found = in_another_tie_order(case, seed)
    lenient = compare(case, found, any_tie_order=True)
    assert not lenient.failures
    assert {difference.excuse for difference in lenient.differences} <= {"tie", "follows", "rounding"}
    assert bool(compare(case, found).failures) == bool(lenient.differences)


@settings(max_examples=200)
@given(dialects, st.sampled_from(list(WRONG_ROWS)), seeds, st.booleans())
def test_one_wrong_row_is_never_excused(dialect, wrong, seed, any_tie_order):
    case = hard_case(small_spec(dialect), "plain", seed)
    expected = answer(case)[0]
    result = compare(case, WRONG_ROWS[wrong](expected, seed % (len(expected) - 1)), any_tie_order)
    assert result.failures and result.stage


@settings(max_examples=60)
@given(st.sampled_from(["duplicated", "shifted", "rescored", "cut short"]), seeds)
def test_ties_are_no_cover_for_a_wrong_row(wrong, seed):
    case = hard_case(small_spec(), "ties", seed)
    found = WRONG_ROWS[wrong](in_another_tie_order(case, seed), seed % 10)
    assert compare(case, found, any_tie_order=True).failures


@pytest.mark.parametrize(
    ("changes", "stage", "words"),
    [
        ({"nms_thresh": 0.71}, "suppression", "It is kept, though its IoU"),
        ({"nms_thresh": 0.69}, "suppression", "It is absent, though its IoU"),
        ({"pre_nms_top_n": 300}, "candidates", "Is a top-k or a cap lower?"),
        ({"fpn_post_nms_top_n": 900}, "merge", "the output ends there"),
        ({"fpn_post_nms_top_n": 1100}, "merge", "caps end the output"),
        ({"min_size": 24}, "candidates", "size test"),
        ({"dialect": "maskrcnn-benchmark"}, "candidates", "pixel convention"),
        ({"box_weights": [1, 1, 1.01, 1]}, "candidates", "box weights"),
    ],
)
def test_a_changed_setting_is_traced_to_its_stage_on_real_heads(changes, stage, words):
    case = read_case(SAMPLE)
    for any_tie_order in (False, True):
        result = compare(case, answer(case, case.spec.replace(**changes))[0], any_tie_order)
        assert result.stage == stage and words in result.failures[0].reason


def test_another_tie_order_on_real_heads_is_excused_and_counted():
    case = read_case(SAMPLE)
    result = compare(case, in_another_tie_order(case, 0), any_tie_order=True)
    assert len(result.differences) > 10 and not result.failures


@pytest.mark.parametrize(("width", "excused"), [(60.00001, True), (60.01, False)])
def test_an_iou_is_excused_with_what_follows_only_within_rounding_of_the_threshold(width, excused):
    # The second box has IoU width / 100 with the first, and suppresses the third if it is kept.
    boxes = np.float32([[0, 0, 100, 10], [0, 0, width, 10], [0, 0, 50, 10]])
    none = np.zeros(3, int)
    table = Candidates(boxes, np.float32([3, 2, 1]), none, none > 0, np.full(3, np.nan), none, none)
    rows = Rows(boxes, table.scores, none)
    result = compare_proposals("image", small_spec(), table, taken(rows, [0, 2]), taken(rows, [0, 1]), False)
    assert (sorted(d.excuse or "" for d in result.differences) == ["follows", "rounding"]) == excused
    assert bool(result.failures) != excused


def test_errors_within_the_contract_pass_and_are_measured():
    case = hard_case(small_spec(), "plain")
    result = compare(case, changed(answer(case)[0], "boxes", 3, 5e-4))
    assert not result.differences and result.box_error == pytest.approx(5e-4, abs=2e-5)


@pytest.mark.parametrize(
    ("name", "place", "value", "words"),
    [
        ("boxes", (0, 0, 1), np.nan, "NaN"),
        ("scores", (0, 3), np.inf, "Inf"),
        ("masks", (0, 1, 0, 0), np.nan, "NaN"),
        ("boxes", (0, 2, 0), 1, "not zero after"),
        ("labels", (0, 3), -1, "not zero after"),
        ("counts", 0, 5, "counts is 5"),
        ("counts", 0, -1, "counts is -1"),
    ],
)
def test_malformed_outputs_are_named(name, place, value, words):
    shapes = {"boxes": (1, 4, 4), "scores": (1, 4), "labels": (1, 4), "masks": (1, 4, 2, 2)}
    outputs = {key: np.zeros(shape) for key, shape in shapes.items()} | {"counts": np.array([2])}
    spec = ModelSpec.of_postprocessor(small_spec())
    assert malformation(spec, outputs, 0) is None
    outputs[name][place] = value
    assert words in malformation(spec, outputs, 0)

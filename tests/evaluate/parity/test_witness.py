"""The rule itself, on a few made-up boxes."""

from dataclasses import replace

import numpy as np
import pytest

from rpnkit.evaluate.parity.bias import Bias
from rpnkit.evaluate.parity.matching import Rows, match
from rpnkit.evaluate.parity.near_misses import NearMisses, Selection, Standing
from rpnkit.evaluate.parity.tolerances import CONTRACT, FP16, FP32
from rpnkit.evaluate.parity.witness import Hearing
from tests.evaluate.parity.tampering import changed, duplicated, swapped

RULES = Selection(score_thresh=0.05, nms_thresh=0.5, cap=100, iou_offset=0, by_label=True)


def spread(count=10):
    """Boxes that do not touch, with scores from 0.95 down to 0.1."""
    boxes = np.float32([[30 * n, 0, 30 * n + 20, 20] for n in range(count)])
    return Rows(boxes, np.linspace(0.95, 0.1, count, dtype=np.float32), np.ones(count, np.int32))


def strips(*rows):
    """Boxes of one label from (width, score): two of them have the IoU of their widths' ratio."""
    boxes = np.float32([[0, 0, width, 100] for width, _ in rows])
    return Rows(boxes, np.float32([score for _, score in rows]), np.ones(len(rows), np.int32))


def near(rows, doubtful=(), repeats=False):
    standing = np.where(np.isin(np.arange(len(rows)), doubtful), Standing.POSSIBLE, Standing.CERTAIN)
    return NearMisses(replace(rows, extras={}), standing, np.full(len(rows), repeats), rows.extras)


def witnessed(expected, found, near_misses, rules=RULES):
    """Whether there are differences, and each has a witness."""
    image = Hearing(rules, FP16, expected, found, match(expected, found, FP16), near_misses).judge("")
    return {difference.excuse for difference in image.differences} == {"witness"}


def test_a_score_may_cross_the_threshold_only_from_just_beside_it():
    for score, due in ((0.0505, True), (0.06, False)):
        both = strips((10, 0.9), (100, score))
        assert witnessed(both, both[:1], near(both)) == due


def test_the_last_place_may_go_only_to_a_near_miss_and_only_if_the_output_is_full():
    expected, found = strips((10, 0.9), (100, 0.3)), strips((10, 0.9), (1000, 0.299))
    everything, full = strips((10, 0.9), (100, 0.3), (1000, 0.299)), replace(RULES, cap=2)
    assert witnessed(expected, found, near(everything), full)
    assert not witnessed(expected, found, near(expected), full)
    assert not witnessed(expected, found, near(everything))


@pytest.mark.parametrize(("width", "due"), [(50.05, True), (45, False)])
def test_an_iou_may_flip_with_what_follows_only_at_the_threshold(width, due):
    everything = strips((100, 0.9), (width, 0.8), (40, 0.7))
    assert witnessed(everything[[0, 2]], everything[[0, 1]], near(everything)) == due


def test_a_box_gives_way_only_to_a_near_miss_of_nearly_its_score():
    for score, due in ((0.899, True), (0.8, False)):
        both = strips((100, 0.9), (90, score))
        assert witnessed(both[:1], both[1:], near(both)) == due
    assert not witnessed(strips((100, 0.9)), strips((90, 0.9)), near(strips((100, 0.9))))


def test_a_box_whose_proposal_is_in_doubt_must_leave_its_heir():
    rows = strips((1000, 0.95), (100, 0.9), (90, 0.6))
    assert witnessed(rows[[0, 1]], rows[[0, 2]], near(rows, doubtful=[1]))
    assert not witnessed(rows[[0, 1]], rows[[0]], near(rows, doubtful=[1]))


def test_a_box_that_the_models_own_code_moved_has_no_witness():
    ours = spread()
    assert not witnessed(changed(ours, "boxes", 0, 2), ours, near(ours))


def test_equal_scores_are_no_excuse_for_dropping_both():
    rows = changed(spread(), "labels", 1, 1)
    rows.scores[1] = rows.scores[0]
    for near_misses in (near(rows), None):
        image = Hearing(RULES, FP16, rows, rows[2:], match(rows, rows[2:], FP16), near_misses).judge("")
        assert [difference.row for difference in image.failures] == [0, 1]


@pytest.mark.parametrize(("score", "excuse"), [(0.499, None), (0.45, "harmless")])
def test_a_box_that_rounding_could_make_confident_may_not_vanish(score, excuse):
    rows = strips((1000, 0.9), (100, score))
    image = Hearing(RULES, FP16, rows, rows[:1], match(rows, rows[:1], FP16), near(rows)).judge("")
    assert [difference.excuse for difference in image.differences] == [excuse]


def test_a_box_that_goes_with_no_replacement_is_diagnosed_before_one_that_is_replaced():
    def badness(expected, found, near_misses):
        assert witnessed(expected, found, near_misses)
        return Hearing(RULES, FP16, expected, found, match(expected, found, FP16), near_misses).judge("").badness

    rivals, apart = strips((100, 0.9), (90, 0.899)), strips((1000, 0.9), (100, 0.6))
    assert badness(apart, apart[:1], near(apart, doubtful=[1])) > badness(rivals[:1], rivals[1:], near(rivals))


def test_a_flat_parts_box_may_repeat_elsewhere_but_not_change_its_size():
    expected, full = strips((100, 0.3)), replace(RULES, cap=1)
    elsewhere = changed(expected, "boxes", 0, 200)
    assert witnessed(expected, elsewhere, near(expected, [0], repeats=True), full)
    assert not witnessed(expected, elsewhere, near(expected, [0]), full)
    assert not witnessed(expected, strips((30, 0.3)), near(expected, [0], repeats=True), full)


def test_another_mask_needs_a_near_miss_that_has_it():
    expected, found = (replace(strips((100, 0.9)), extras={"masks": np.full((1, 2, 2), p)}) for p in (0.9, 0.5))
    twins = replace(strips((100, 0.9), (100, 0.9)), extras={"masks": np.float32([0.9, 0.5]).repeat(4).reshape(2, 2, 2)})
    assert witnessed(expected, found, near(twins))
    assert not witnessed(expected, found, near(expected))
    assert not witnessed(expected, found, near(replace(expected, extras={})))


@pytest.mark.parametrize(
    "found", [swapped(spread(), 8), duplicated(spread(), 8), changed(spread(), "scores", 9, -0.07)]
)
def test_what_nms_cannot_return_fails_however_weak(found):
    rows = spread()
    assert Hearing(RULES, FP16, rows, found, match(rows, found, FP16), near(rows)).judge("").failures


def test_half_the_limit_fails_as_a_bias_and_passes_as_noise():
    rows, step = spread(200), np.float32(FP16.box_px / 2)
    for moves, is_biased in ((step, True), (np.random.default_rng(0).choice([-step, step], (200, 4)), False)):
        bias = Bias()
        bias.add(rows, replace(rows, boxes=rows.boxes + moves), FP16)
        assert bool(bias.fault()) == is_biased


@pytest.mark.parametrize("tolerance", [CONTRACT, FP32])
def test_two_float32_steps_match_far_from_the_origin(tolerance):
    rows = changed(strips((10, 0.9)), "boxes", 0, 30_000)
    assert match(rows, replace(rows, boxes=rows.boxes + 2 * np.spacing(rows.boxes)), tolerance).tolist() == [0]

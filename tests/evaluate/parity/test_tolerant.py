from dataclasses import replace

import numpy as np
import pytest

from rpnkit.evaluate.parity.matching import Rows
from rpnkit.evaluate.parity.tolerant import TOLERANCES, Selection, compare_detections
from rpnkit.evaluate.parity.verdict import Tally
from tests.evaluate.parity.tampering import changed, dropped, duplicated, swapped, taken

RULES = Selection(score_thresh=0.05, nms_thresh=0.5, cap=100, iou_offset=0, by_label=True)
FP32 = TOLERANCES["fp32"]


def spread(count=50):
    """Boxes that do not touch, with scores from 0.95 down to 0.1."""
    boxes = np.float32([[30 * n, 0, 30 * n + 20, 20] for n in range(count)])
    scores = np.linspace(0.95, 0.1, count, dtype=np.float32)
    return Rows(boxes, scores, np.ones(count, np.int32), np.full((count, 2, 2), 0.5, np.float32))


def strips(*rows):
    """Boxes of one label from (width, score): two of them have the IoU of their widths' ratio."""
    boxes = np.float32([[0, 0, width, 10] for width, _ in rows])
    return Rows(boxes, np.float32([score for _, score in rows]), np.ones(len(rows), np.int32))


def excuses(expected, found, rules=RULES, **options):
    return sorted(str(d.excuse) for d in compare_detections("", rules, expected, found, FP32, **options).differences)


def judged(*founds, right=0, tolerance=FP32, settings_differ=False, stage_diverges=False):
    """The tally of those answers to `spread()`, after `right` right ones."""
    tally = Tally(tolerance)
    for found in [spread()] * right + list(founds):
        tally.add(compare_detections("image", RULES, spread(), found, tolerance))
    tally.close(settings_differ, stage_diverges)
    return tally


def test_drift_within_the_tolerance_matches_even_if_rows_change_places():
    expected = changed(spread(), "scores", 1, spread().scores[0] - spread().scores[1] - 0.001)
    found = swapped(changed(changed(expected, "scores", 1, 0.0015), "boxes", 7, 0.4), 0)
    result = compare_detections("", RULES, expected, found, FP32)
    assert (result.matched, result.differences) == (50, ()) and result.box_error == pytest.approx(0.4, abs=1e-4)


@pytest.mark.parametrize(
    "found",
    [
        swapped(spread(), 40),
        duplicated(spread(), 40),
        dropped(spread(), 0),
        changed(spread(), "labels", 0, 1),
        changed(spread(), "boxes", 0, 5000),
        changed(spread(), "scores", 49, -0.07),
        replace(spread(), masks=None),
    ],
    ids=["swapped", "duplicated", "best dropped", "best relabelled", "best moved", "under the threshold", "no masks"],
)
def test_what_drift_cannot_do_fails_however_many_boxes_are_right(found):
    assert judged(found, right=30).causes[None]


@pytest.mark.parametrize(("name", "by"), [("boxes", 0.6), ("scores", 0.003), ("masks", 0.02)])
def test_the_allowance_covers_one_box_in_a_hundred_and_no_more(name, by):
    found = changed(spread(), name, 40, by)
    assert +judged(*[found] * 10, right=10).causes == {"allowance": 10}
    assert +judged(*[found] * 11, right=9).causes == {None: 11}
    assert not +judged(*[found] * 11, right=9, tolerance=TOLERANCES["fp16"]).causes


@pytest.mark.parametrize("cause", ["settings_differ", "stage_diverges"])
def test_nothing_is_excused_once_another_cause_is_known(cause):
    tally = judged(dropped(spread(), 40), right=10, **{cause: True})
    assert +tally.causes == {None: 1} and tally.images[-1].failures


def test_nothing_is_excused_unless_most_boxes_match():
    low = replace(spread(), scores=np.linspace(0.0519, 0.0501, 50, dtype=np.float32))
    tally = Tally(FP32)
    tally.add(compare_detections("", RULES, low, taken(low, slice(20)), FP32))
    assert tally.causes == {"threshold": 30}
    assert "unless most boxes match" in tally.close(False, False) and tally.causes[None] == 30


def test_a_score_is_excused_only_at_the_threshold():
    assert excuses(strips((10, 0.9), (100, 0.051)), strips((10, 0.9))) == ["threshold"]
    assert excuses(strips((10, 0.9), (100, 0.053)), strips((10, 0.9))) == ["allowance"]


def test_the_last_place_is_excused_only_if_the_other_side_is_full():
    expected, found = strips((10, 0.9), (100, 0.3)), strips((10, 0.9), (1000, 0.301))
    assert excuses(expected, found, replace(RULES, cap=2)) == ["cap", "cap"]
    assert excuses(expected, found, replace(RULES, cap=3)) == ["allowance", "allowance"]


@pytest.mark.parametrize(("width", "due"), [(50.05, ["follows", "rounding"]), (49, ["allowance"])])
def test_an_iou_is_excused_with_what_follows_only_at_the_threshold(width, due):
    assert excuses(strips((100, 0.9), (40, 0.3)), strips((100, 0.9), (width, 0.4))) == due


def test_two_boxes_of_one_score_may_change_places_only_if_both_are_candidates():
    expected, found = strips((100, 1.0)), strips((90, 1.0))
    assert excuses(expected, found, candidates=strips((100, 1.0), (90, 1.0))) == ["follows", "tie"]
    assert excuses(expected, found, candidates=strips((100, 1.0), (80, 1.0))) == ["allowance"]


def test_the_listed_differences_stop_growing_but_all_are_counted():
    tally, image = Tally(FP32), compare_detections("", RULES, spread(600), taken(spread(), slice(0)), FP32)
    for _ in range(100):
        tally.add(image)
    tally.close(False, False)
    assert tally.causes[None] == sum(len(i.failures) + i.unlisted for i in tally.images) == 60_000
    assert len(tally.images[-1].failures) == 3

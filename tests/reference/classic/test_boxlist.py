import math

import pytest
import torch

from rpnkit.reference import (
    FLIP_LEFT_RIGHT,
    FLIP_TOP_BOTTOM,
    BoxCoder,
    BoxList,
    boxlist_iou,
    boxlist_nms,
    cat_boxlist,
    remove_small_boxes,
)


class Masks:
    """A field that follows the geometry, and records how."""

    def __init__(self, *history):
        self.history = history

    def resize(self, size):
        return Masks("resize", size)

    def transpose(self, method):
        return Masks("transpose", method)

    def crop(self, box):
        return Masks("crop", box)


def boxes(rows=((10, 20, 29, 59),), mode="xyxy", **fields):
    made = BoxList(rows, (100, 80), mode)
    for name, data in fields.items():
        made.add_field(name, data)
    return made


def test_sides_count_both_end_pixels():
    corners = boxes()
    assert corners.convert("xyxy") is corners
    assert corners.convert("xywh").bbox.tolist() == [[10, 20, 20, 40]]
    assert corners.area().tolist() == corners.convert("xywh").area().tolist() == [800]
    assert boxes([[5, 5, 0.5, 3]], "xywh").convert("xyxy").bbox.tolist() == [[5, 5, 5, 7]]


@pytest.mark.parametrize(
    ("operation", "argument", "size", "corners", "sized"),
    [
        ("resize", (200, 160), (200, 160), [20, 40, 58, 118], [20, 40, 40, 80]),  # the stored numbers, in either mode
        ("resize", (200, 40), (200, 40), [20, 10, 58, 29.5], [20, 10, 39, 20.5]),
        ("transpose", FLIP_LEFT_RIGHT, (100, 80), [70, 20, 89, 59], [70, 20, 20, 40]),
        ("transpose", FLIP_TOP_BOTTOM, (100, 80), [10, 21, 29, 60], [10, 21, 20, 40]),
        ("crop", (15, 10, 60, 50), (45, 40), [0, 10, 14, 40], [0, 10, 15, 31]),
    ],
)
def test_geometry_keeps_the_mode_and_moves_the_fields(operation, argument, size, corners, sized):
    labels = torch.tensor([3])
    for mode, expected in (("xyxy", corners), ("xywh", sized)):
        moved = getattr(boxes(labels=labels, masks=Masks()).convert(mode), operation)(argument)
        assert (moved.bbox.tolist(), moved.size, moved.mode) == ([expected], size, mode)
        assert moved.get_field("labels") is labels and moved.get_field("masks").history == (operation, argument)


def test_clipping_is_in_place_and_can_drop_empty_boxes():
    original = boxes([[-5, -5, 150, 150], [120, 10, 130, 20]], labels=torch.tensor([1, 2]))
    assert original.clip_to_image().get_field("labels").tolist() == [1]
    assert original.bbox.tolist() == [[0, 0, 99, 79], [99, 10, 99, 20]]
    assert original.clip_to_image(remove_empty=False) is original


def test_fields_are_indexed_copied_moved_and_joined():
    both = boxes([[0, 0, 9, 9], [0, 0, 3, 9]], labels=torch.tensor([1, 2]), scores=torch.tensor([0.5, 0.25]))
    assert cat_boxlist([both[[1]], both[:1]]).get_field("labels").tolist() == [2, 1]
    assert remove_small_boxes(both, 4).get_field("labels").tolist() == [1, 2]
    assert remove_small_boxes(both, 5).get_field("labels").tolist() == [1]
    assert both.copy_with_fields("scores").fields() == ["scores"]
    assert not both.copy_with_fields(["masks"], skip_missing=True).has_field("masks")
    assert both.to("meta").bbox.is_meta and both.to("meta").get_field("labels").is_meta


def test_nms_suppresses_above_the_threshold_and_keeps_the_given_order():
    three = boxes([[50, 50, 59, 59], [0, 0, 9, 4], [0, 0, 9, 9]], scores=torch.tensor([0.25, 0.5, 0.75]))
    assert boxlist_iou(three, three[2:]).tolist() == [[0], [0.5], [1]]
    assert len(boxlist_nms(three, 0.5)) == 3
    kept = boxlist_nms(three.convert("xywh"), 0.49)
    assert (kept.mode, kept.get_field("scores").tolist()) == ("xywh", [0.25, 0.75])
    assert len(boxlist_nms(three, 0.49, max_proposals=1)) == 1
    assert boxlist_nms(three, 0, max_proposals=1) is three
    assert len(boxlist_nms(three[:0], 0.5)) == 0


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda: boxes([1, 2, 3, 4])),
        (ValueError, lambda: boxes([[1, 2, 3]])),
        (ValueError, lambda: boxes().convert("cxcywh")),
        (ValueError, lambda: cat_boxlist([boxes(), boxes(labels=torch.ones(1))])),
        (NotImplementedError, lambda: boxes().transpose(2)),
        (KeyError, lambda: boxes().copy_with_fields("masks")),
        (RuntimeError, lambda: boxlist_iou(boxes(), boxes().resize((5, 5)))),
    ],
)
def test_misuse_raises(error, call):
    with pytest.raises(error):
        call()


def test_the_coder_round_trips_and_decodes_every_class():
    coder, anchor, box = BoxCoder((10, 10, 5, 5)), torch.tensor([[0.0, 0, 9, 19]]), torch.tensor([[5.0, 0, 24, 19]])
    deltas = coder.encode(box, anchor)
    torch.testing.assert_close(deltas, torch.tensor([[10, 0, 5 * math.log(2), 0]]))
    torch.testing.assert_close(coder.decode(torch.cat([deltas, 0 * deltas], 1), anchor), torch.cat([box, anchor], 1))
    assert coder.decode(torch.zeros(0, 8), torch.zeros(0, 4)).shape == (0, 8)

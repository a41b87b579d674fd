from types import SimpleNamespace

import pytest
import torch

from rpnkit.errors import InputError
from rpnkit.reference import BoxCoder, BoxList, RPNPostProcessor, make_rpn_postprocessor
from rpnkit.reference.rows import pad_rows
from support.cases import BUNDLED, HARD_KINDS, assert_same_proposals, hard_case, read_case, shared, slow, small_spec
from tests.reference.classic.upstream_style import anchor_lists, postprocessor, read_training_file, training_case

DIALECT = "maskrcnn-benchmark"


class StepByStep(RPNPostProcessor):
    """Overriding a step makes `forward` call the public steps one by one."""

    def select_over_all_levels(self, boxlists):
        return super().select_over_all_levels(boxlists)


def run(module, case, targets=None):
    proposals = module(anchor_lists(case), case.objectness, case.deltas, targets)
    size = case.expected[0].shape[1]
    boxes, counts = pad_rows([found.bbox for found in proposals], size)
    return boxes, pad_rows([found.get_field("objectness") for found in proposals], size)[0], counts


@pytest.mark.parametrize("kind", [RPNPostProcessor, StepByStep])
@pytest.mark.parametrize("name", ["bundled", "min-size-clamp", "small-level", *slow("c4", "fpn")])
def test_inference_matches_upstream(name, kind):
    bundled = next(path for path in BUNDLED if path.name.startswith(DIALECT))
    case = read_case(bundled if name == "bundled" else shared(f"golden/{DIALECT}--{name}.safetensors"))
    assert_same_proposals(run(postprocessor(case.spec, kind), case), case.upstream)


@pytest.mark.parametrize("kind", [RPNPostProcessor, StepByStep])
@pytest.mark.parametrize("name", ["c4", "per-batch", "per-image"])
def test_training_matches_upstream(name, kind):
    fields, tensors = read_training_file(shared(f"golden/{DIALECT}--train-{name}.safetensors"))
    case = training_case(fields, tensors)
    rows = zip(tensors["gt_boxes"], tensors["gt_counts"], case.image_sizes.tolist(), strict=True)
    targets = [BoxList(boxes[:count], (w, h)) for boxes, count, (h, w) in rows]
    module = postprocessor(case.spec, kind, fpn_post_nms_per_batch=fields["fpn_post_nms_per_batch"]).train()
    assert_same_proposals(run(module, case, targets), case.upstream)


@pytest.mark.parametrize("kind", HARD_KINDS)
@pytest.mark.parametrize("changes", [{}, {"nms_thresh": 0}, {"post_nms_top_n": -1}, {"box_weights": [10, 10, 5, 5]}])
def test_hard_inputs_give_the_references_proposals(kind, changes):
    case = hard_case(small_spec(DIALECT, **changes), kind)
    module = postprocessor(case.spec, box_coder=BoxCoder(case.spec.box_weights))
    assert_same_proposals(run(module, case), case.expected)


def test_one_level_ignores_the_merge_cap_and_loses_its_own_with_nms():
    case = hard_case(small_spec(DIALECT, strides=[8], anchor_sizes=[[16]], min_size=0), "plain", batch=1)
    inputs = anchor_lists(case), case.objectness, case.deltas
    assert len(RPNPostProcessor(60, 20, 0.7, 0, fpn_post_nms_top_n=5).eval()(*inputs)[0]) == 20
    assert len(RPNPostProcessor(60, 20, 0.0, 0).eval()(*inputs)[0]) == 60


def test_the_batch_shares_one_cap_in_training_and_ground_truth_follows():
    case = hard_case(small_spec(DIALECT), "plain")
    case.objectness[0][0] += 100  # saturated, so only the logits can rank these
    inputs = anchor_lists(case), case.objectness, case.deltas
    targets = [BoxList([[-5, 0, 500, 9]], levels[0].size) for levels in inputs[0]]
    first, second = postprocessor(case.spec).train()(*inputs, targets)
    assert (len(first), len(second)) == (41, 1)
    assert second.bbox.tolist() == [[-5, 0, 500, 9]] and second.get_field("objectness").tolist() == [1]
    assert [len(found) for found in postprocessor(case.spec)(*inputs, targets)] == [40, 40]


def test_the_given_anchors_and_changed_attributes_are_used():
    anchors = [[BoxList([[10, 20, 29, 59], [100, 100, 109, 109]], (200, 200))]]
    inputs = anchors, [torch.tensor([1.0, 2.0]).reshape(1, 1, 1, 2)], [torch.zeros(1, 4, 1, 2)]
    module = RPNPostProcessor(10, 10, 0.7, 0).eval()
    assert module(*inputs)[0].bbox.tolist() == [[100, 100, 109, 109], [10, 20, 29, 59]]
    module.min_size = 15
    assert module(*inputs)[0].bbox.tolist() == [[10, 20, 29, 59]]


def test_another_packages_boxlist_and_coder_are_taken_and_returned():
    class Theirs:
        def __init__(self, bbox, image_size, mode):
            self.bbox, self.size, self.mode = bbox, image_size, mode

        def add_field(self, name, data):
            setattr(self, name, data)

    coder = SimpleNamespace(weights=(1, 1, 1, 1), bbox_xform_clip=0.0, decode=BoxCoder((1, 1, 1, 1), 0.0).decode)
    anchors = [[Theirs(torch.tensor([[10.0, 10, 19, 19]]), (99, 99), "xyxy")]]
    inputs = anchors, [torch.zeros(1, 1, 1, 1)], [torch.tensor([0.0, 0, 2, 2]).reshape(1, 4, 1, 1)]
    (found,) = RPNPostProcessor(5, 5, 0.7, 0, coder).eval()(*inputs)
    assert type(found) is Theirs and found.bbox.tolist() == [[10, 10, 19, 19]]  # its clip stops the growth
    coder.decode = lambda deltas, boxes: boxes + deltas
    with pytest.raises(InputError, match="decode is not"):
        RPNPostProcessor(5, 5, 0.7, 0, coder)(*inputs)


def test_the_factory_reads_the_keys_of_its_phase():
    rpn = SimpleNamespace(NMS_THRESH=0.6, MIN_SIZE=2, FPN_POST_NMS_PER_BATCH=False)
    for number, count in enumerate(("PRE", "POST", "FPN_POST"), 1):
        vars(rpn).update({f"{count}_NMS_TOP_N_TRAIN": 100 * number, f"{count}_NMS_TOP_N_TEST": 10 * number})
    config, coder = SimpleNamespace(MODEL=SimpleNamespace(RPN=rpn)), BoxCoder((2, 2, 1, 1))
    for is_train, counts in ((True, (100, 200, 300)), (False, (10, 20, 30))):
        made = make_rpn_postprocessor(config, coder, is_train)
        assert (made.pre_nms_top_n, made.post_nms_top_n, made.fpn_post_nms_top_n) == counts
        assert (made.nms_thresh, made.min_size, made.box_coder, made.fpn_post_nms_per_batch) == (0.6, 2, coder, False)


def test_wrong_shapes_are_named():
    case = hard_case(small_spec(DIALECT), "plain")
    module, anchors = postprocessor(case.spec), anchor_lists(case)
    with pytest.raises(InputError, match="3 levels of objectness"):
        module([levels[:2] for levels in anchors], case.objectness, case.deltas)
    with pytest.raises(InputError, match="needs 576 anchors"):
        module([levels[::-1] for levels in anchors], case.objectness, case.deltas)
    with pytest.raises(InputError, match="channels-last"):
        module(anchors, *([t.permute(0, 2, 3, 1) for t in part] for part in (case.objectness, case.deltas)))

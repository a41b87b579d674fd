import copy
import re
from argparse import Namespace

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models import get_model
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import FrozenBatchNorm2d

import rpnkit
from rpnkit import runtime
from rpnkit.errors import InputError
from rpnkit.export import to_onnx
from rpnkit.frameworks import adapt, load_source
from rpnkit.frameworks.torchvision import as_source
from support.cases import small_detector
from support.comparing import assert_match, coco_photos, from_runtime, odd_photos, through_the_reference
from support.models import exported_detector
from support.tiny import backbone, noise, predict, spread_scores, tiny

MOBILE = "fasterrcnn_mobilenet_v3_large_320_fpn"
CHEAP = {"min_size": 128, "max_size": 200, "rpn_post_nms_top_n_test": 30, "box_detections_per_img": 8}


@pytest.mark.slow
def test_every_photo_gives_torchvisions_detections_at_every_batch_size_and_accelerated():
    original, photos = small_detector().mask_rcnn(), [*coco_photos(), *odd_photos()]
    expected = predict(original, photos)
    assert_match(predict(rpnkit.accelerate(original), photos), expected, pixels=0.01, score=1e-4)
    with runtime.load(exported_detector()) as model:
        for batch_size in (1, 3, 8):
            assert_match([from_runtime(d) for d in model.detect(photos, batch_size)], expected)


def fine_tuned(name, path, frozen):
    """A stock model with 3 classes and lively random weights, saved as torchvision's training script saves it."""
    torch.manual_seed(1)
    model = get_model(name, weights=None, weights_backbone=None, num_classes=4, **CHEAP)
    norms = {key: norm for key, norm in model.named_modules() if isinstance(norm, nn.BatchNorm2d)}
    for key, norm in norms.items():
        norm.momentum = 1.0
        nn.init.constant_(norm.weight, 0.2 if "bn3" in key else 1)  # or the residual blocks would be chaotic
    with torch.no_grad():  # so that the norms' statistics are those of real activations
        targets = [{"boxes": torch.tensor([[5.0, 8, 40, 50]]), "labels": torch.tensor([2])}] * 2
        targets[0]["masks"] = torch.ones(1, 100, 130, dtype=torch.uint8)
        model.roi_heads.fg_bg_sampler.batch_size_per_image = 8
        model.train()(list(torch.rand(2, 3, 100, 130)), targets)
    for key, norm in norms.items() if frozen else ():
        model.set_submodule(key, FrozenBatchNorm2d(norm.num_features))
        model.get_submodule(key).load_state_dict(norm.state_dict())
    state = {f"module.{key}": value for key, value in spread_scores(model).state_dict().items()}
    torch.save({"model": state, "epoch": np.int64(3), "args": Namespace(lr=0.02)}, path)
    return model.eval()


@pytest.fixture(scope="module")
def mobile(tmp_path_factory):
    path = tmp_path_factory.mktemp("mobile") / "last.pth"
    return fine_tuned(MOBILE, path, frozen=True), path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "frozen"),
    [
        ("fasterrcnn_resnet50_fpn", True),
        ("maskrcnn_resnet50_fpn_v2", False),
        ("fasterrcnn_mobilenet_v3_large_fpn", True),
    ],
)
@pytest.mark.usefixtures("cpu_bodies_only")
def test_a_stock_architecture_exports_from_a_fine_tuning_checkpoint(name, frozen, tmp_path):
    model, photos = fine_tuned(name, tmp_path / "last.pth", frozen), [noise(), noise(150, 97, seed=1)]
    source = load_source(f"torchvision:{name}", tmp_path / "last.pth", CHEAP)
    assert to_onnx(source.exportable, tmp_path / "model.onnx").detections.num_classes == 3
    truth = predict(model, photos)
    with runtime.load(tmp_path / "model.onnx") as exported:
        assert exported.spec.assumed["box_nms_thresh"] == "0.5" and exported.spec.checkpoint.name == "last.pth"
        assert_match([from_runtime(d) for d in exported.detect(photos)], truth)
    assert_match(predict(rpnkit.accelerate(model), photos), truth)


@pytest.mark.slow
@pytest.mark.usefixtures("cpu_bodies_only")
def test_a_model_with_one_feature_map_exports_and_is_left_as_it_was(tmp_path):
    model, photos = tiny(masks=True).train(), [noise(), noise(150, 97, seed=1)]
    before = copy.deepcopy(model)
    to_onnx(model, tmp_path / "model.onnx")
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    with runtime.load(tmp_path / "model.onnx") as exported:
        assert_match([from_runtime(d) for d in exported.detect(photos)], predict(model.eval(), photos))


def test_a_stock_name_takes_its_classes_and_frozen_norms_from_the_checkpoint(mobile):
    source = load_source(f"torchvision:{MOBILE}", mobile[1], CHEAP)
    kinds = {type(module) for module in source.detector.modules()}
    assert FrozenBatchNorm2d in kinds and nn.BatchNorm2d not in kinds
    assert source.spec.detections.num_classes == 3
    truth = predict(mobile[0], [noise()])
    assert_match([through_the_reference(source, noise())], truth)
    assert_match([from_runtime(source.detect(noise()))], truth, 1, 0, 0)


def test_every_assumed_value_is_listed_in_a_form_that_set_reads_back(mobile):
    spec = load_source(f"torchvision:{MOBILE}", mobile[1]).spec
    wanted = {"anchor_sizes", "aspect_ratios", "min_size", "max_size", "image_mean", "image_std", "norm_eps"}
    assert {*wanted, "rpn_nms_thresh", "box_nms_thresh", "box_score_thresh"} <= spec.assumed.keys()
    again = load_source(f"torchvision:{MOBILE}", mobile[1], spec.assumed).spec
    assert again.replace(assumed=spec.assumed) == spec


def test_a_checkpoint_that_does_not_fit_its_name_or_anchors_is_explained(mobile):
    with pytest.raises(
        InputError, match=r"trained with 15 anchors a cell, but the anchors in use give 3.*anchor_sizes"
    ):
        load_source(f"torchvision:{MOBILE}", mobile[1], {"anchor_sizes": "[32,64,128]"})
    with pytest.raises(InputError, match=r"\[4, 1024\] but must be \[9, 1024\]"):
        load_source(f"torchvision:{MOBILE}", mobile[1], {"num_classes": 9})


def test_random_weights_are_the_same_each_time_and_leave_the_generator_alone():
    state = torch.get_rng_state()
    first, second = (load_source(f"torchvision:{MOBILE}", random_weights=True).detector for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


def with_anchors(sizes=(16, 24, 32, 48, 64), ratios=(0.5, 1.0, 2.0)):
    return {"rpn_anchor_generator": AnchorGenerator((sizes,), (ratios,))}


def other_eps():
    network = backbone()
    network[1].eps = 0.5
    return network


@pytest.mark.parametrize(
    ("key", "value", "options"),
    [
        ("min_size", 64, None),
        ("max_size", 100, None),
        ("fixed_size", (128, 64), None),
        ("size_divisible", 64, None),
        ("image_mean", [0.1, 0.2, 0.3], None),
        ("image_std", [0.5, 0.5, 1.0], None),
        ("rpn_pre_nms_top_n_test", 9, None),
        ("rpn_post_nms_top_n_test", 6, None),
        ("rpn_nms_thresh", 0.1, None),
        ("rpn_score_thresh", 0.54, None),
        ("box_score_thresh", 0.45, None),
        ("box_nms_thresh", 0.1, None),
        ("box_detections_per_img", 7, None),
        ("bbox_reg_weights", (1.0, 1.0, 1.0, 1.0), None),
        ("anchor_sizes", [[9, 20, 30, 40, 70]], with_anchors(sizes=(9, 20, 30, 40, 70))),
        ("aspect_ratios", [[0.3, 1, 3]], with_anchors(ratios=(0.3, 1, 3))),
        ("norm_eps", 0.5, {"make_backbone": other_eps}),
    ],
)
def test_each_set_key_has_the_effect_of_torchvisions_own_argument(key, value, options):
    model, photos = tiny(), [noise()]
    before, truth = predict(model, photos), predict(tiny(**(options or {key: value})), photos)
    with pytest.raises(AssertionError, match="detections match"):
        assert_match(before, truth, 1, 1e-3, 1e-5)
    source = as_source(model, {key: value}, False)
    assert_match([through_the_reference(source, noise())], truth, 1, 1e-2, 1e-4)
    assert_match([from_runtime(source.detect(noise()))], truth, 1, 0, 0)
    assert_match(predict(model, photos), before, 1, 0, 0)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"box_score_tresh": 0.1}, "Did you mean 'box_score_thresh'"),
        ({"min_size": "big"}, "min_size is 'big'"),
        ({"image_std": [1, 0, 1]}, "image_std"),
        ({"anchor_sizes": [[32], [64]]}, "1 feature maps, but anchor_sizes has 2 levels"),
        ({"anchor_sizes": [[32]]}, "scores [15] anchors a cell, but the anchor generator gives [3]"),
    ],
)
def test_a_wrong_setting_is_named(overrides, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        as_source(tiny(), overrides, False)


def test_a_photo_that_is_mostly_padding_gives_what_it_does_after_an_ordinary_one():
    model, sliver = tiny(), noise(12, 160)
    source = as_source(model, {}, False)
    truth = predict(model, [noise(), sliver])[1:]
    assert_match([from_runtime(source.detect(sliver))], truth, 1, 0, 0)
    assert_match([through_the_reference(source, sliver)], truth, 1, 1e-2, 1e-4)


def test_proposals_only_gives_the_rpns_own_boxes():
    source = as_source(tiny(masks=True), {}, True)
    assert source.spec.output_names == ["boxes", "scores", "counts"]
    assert_match([through_the_reference(source, noise())], [from_runtime(source.detect(noise()))], 1, 1e-3, 1e-5)


class SoftRpn(RegionProposalNetwork):
    def filter_proposals(self, *arguments):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m.rpn, "__class__", SoftRpn), "rpn (SoftRpn), which overrides filter_proposals"),
        (lambda m: setattr(m.roi_heads, "postprocess_detections", print), "overrides postprocess_detections"),
        (lambda m: m.roi_heads.register_forward_hook(print), "the forward hook on roi_heads"),
        (lambda m: setattr(m, "transform", nn.Identity()), "transform, which is Identity"),
        (lambda m: setattr(m.rpn.anchor_generator, "sizes", ((8,) * 5,)), "cell_anchors are not those of its sizes"),
        (lambda m: setattr(m.rpn.box_coder, "bbox_xform_clip", 9), "bbox_xform_clip = 9"),
        (lambda m: setattr(m.roi_heads.box_roi_pool, "output_size", (3, 5)), "3x5 output"),
        (lambda m: setattr(m.roi_heads.box_roi_pool, "featmap_names", ["p2"]), "asks for the maps ['p2']"),
        (lambda m: vars(m.transform).update(image_mean=[0.5] * 4, image_std=[1]), "image of 4 channels"),
        (lambda m: m.backbone.__setitem__(2, torch.jit._script.script(nn.ReLU())), "backbone.2, which is TorchScript"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_part_that_would_not_be_reproduced_is_refused_by_name(change, cause):
    model = tiny()
    change(model)
    with pytest.raises(InputError, match=re.escape(cause)):
        adapt(model)

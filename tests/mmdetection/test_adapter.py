"""Settings and architectures, through the reference's stages, against mmdetection's own inference."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from rpnkit import runtime
from rpnkit.frameworks import load_source
from support.comparing import from_runtime, through_the_reference
from support.mmdetection import WIDTH, narrowed, photos, predict, seeded_model
from tests.mmdetection.families import CASCADE, FAMILIES, FASTER, MASK, assert_same, model_of

_PIPELINE = "test_dataloader.dataset.pipeline"
_LOAD, _PACK = {"type": "LoadImageFromFile"}, {"type": "PackDetInputs"}
_RESIZE = {"type": "Resize", "scale": (320, 200), "keep_ratio": True}

CHANGES = {
    "stretched": (MASK, {f"{_PIPELINE}.1.keep_ratio": False}),
    "pillow": (FASTER, {f"{_PIPELINE}.1.backend": "pillow"}),
    "float pixels": (FASTER, {f"{_PIPELINE}.0.to_float32": True}),
    "not resized": (FASTER, {_PIPELINE: [_LOAD, {"type": "Resize", "scale_factor": 1.0, "keep_ratio": True}, _PACK]}),
    "padded to a size": (
        MASK,
        {_PIPELINE: [_LOAD, _RESIZE, {"type": "Pad", "size": (330, 230), "pad_val": {"img": (9, 99, 199)}}, _PACK]},
    ),
    "padded to a multiple": (FASTER, {_PIPELINE: [_LOAD, _RESIZE, {"type": "Pad", "size_divisor": 48}, _PACK]}),
    "padded with a float": (
        FASTER,
        {_PIPELINE: [_LOAD, _RESIZE, {"type": "Pad", "size_divisor": 64, "pad_val": {"img": 114.0}}, _PACK]},
    ),
    "padding's value": (
        FASTER,
        {"model.data_preprocessor.pad_value": 2, "model.data_preprocessor.pad_size_divisor": 64},
    ),
    "not normalised": (FASTER, {"model.data_preprocessor.mean": None, "model.data_preprocessor.std": None}),
    "class-agnostic": (
        MASK,
        {"model.roi_head.bbox_head.reg_class_agnostic": True, "model.roi_head.mask_head.class_agnostic": True},
    ),
    "old RoIAlign": (
        FASTER,
        {
            "model.roi_head.bbox_roi_extractor.roi_layer.aligned": False,
            "model.roi_head.bbox_roi_extractor.roi_layer.sampling_ratio": 2,
        },
    ),
    "pooled from stride 8": (
        FASTER,
        {
            "model.neck.start_level": 1,
            "model.rpn_head.anchor_generator.strides": [8, 16, 32, 64, 128],
            "model.roi_head.bbox_roi_extractor.featmap_strides": [8, 16, 32],
        },
    ),
    "thresholds": (
        CASCADE,
        {
            "model.test_cfg.rcnn.score_thr": 0.3,
            "model.test_cfg.rcnn.nms.iou_threshold": 0.2,
            "model.test_cfg.rpn.min_bbox_size": 12,
            "model.rpn_head.bbox_coder.target_means": [0.1, 0, 0.2, 0],
        },
    ),
    "other training": ("dynamic_rcnn/dynamic-rcnn_r50_fpn_1x_coco.py", {}),
    "RPN alone": ("rpn/rpn_r50_fpn_1x_coco.py", {}),
    "RegNet": (
        FASTER,
        {
            "model.backbone": {
                "_delete_": True,
                "type": "RegNet",
                "arch": {"w0": WIDTH, "wa": 20, "wm": 2, "group_w": 8, "depth": 6, "bot_mul": 1},
            }
        },
    ),
}


def assert_same_as_mmdetection(model):
    source, expected = load_source(model), predict(model, photos())
    for detect in (
        lambda photo: through_the_reference(source, photo),
        lambda photo: from_runtime(source.detect(photo)),
    ):
        assert_same([detect(photo) for photo in photos()], expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_mmdetections_boxes_and_masks(family):
    assert_same_as_mmdetection(model_of(family))


@pytest.mark.parametrize("change", CHANGES)
def test_a_setting_is_followed(change):
    name, options = CHANGES[change]
    config = narrowed(name)
    config.merge_from_dict(deepcopy(options))
    assert_same_as_mmdetection(seeded_model(config))


def test_the_runtime_prepares_a_photo_as_mmdetection_does():
    source = load_source(model_of("faster"))
    for photo in photos():
        (batch,) = runtime.preprocess(source.spec, [photo])
        for name, expected in source.inputs(photo).items():
            np.testing.assert_allclose(batch.inputs[name], expected, atol=1e-5)


def test_proposals_only_gives_the_proposals_of_the_whole_model():
    source = load_source(model_of("cascade"), proposals_only=True)
    assert source.spec.kind == "proposer"
    expected = [from_runtime(source.detect(photo)) for photo in photos()]
    assert_same([through_the_reference(source, photo) for photo in photos()], expected)


def test_a_photo_with_no_objects_has_no_masks():
    model = deepcopy(model_of("mask"))
    model.roi_head.test_cfg.score_thr = 1.0
    assert load_source(model).detect(photos()[2]).full_masks().shape == (0, *photos()[2].shape[:2])


@pytest.mark.parametrize("family", ["mask", "cascade", "swin"])
def test_the_users_model_is_left_as_it_was(family):
    model = deepcopy(model_of(family)).train()
    before = [(type(module), module.training, set(vars(module))) for module in model.modules()]
    weights = deepcopy(model.state_dict())
    source = load_source(model)
    source.detect(photos()[2])
    source.original.record(2, 64, 96)
    assert [(type(module), module.training, set(vars(module))) for module in model.modules()] == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_model_without_its_config_says_which_scale_is_assumed():
    model = deepcopy(model_of("faster"))
    del model.cfg
    assert load_source(model).spec.assumed == {"scale": "[1333,800]"}
    told = load_source(model, overrides={"scale": "[320,200]"}).spec
    assert (told.assumed, told.preprocess) == ({}, load_source(model_of("faster")).spec.preprocess)

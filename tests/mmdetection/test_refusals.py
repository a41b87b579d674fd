"""Whatever would give other boxes is refused by its name, and a harmless change is not."""

from copy import deepcopy

import pytest
from mmdet.models.roi_heads import StandardRoIHead

from rpnkit.errors import InputError
from rpnkit.frameworks import load_source
from support.mmdetection import ZOO, save
from tests.mmdetection.families import model_of

_HEAD, _TEST, _PIPELINE = "model.roi_head.bbox_head", "model.test_cfg.rcnn", "test_dataloader.dataset.pipeline"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("retinanet/retinanet_r50_fpn_1x_coco.py", "RetinaNet is a one-stage detector"),
        ("dino/dino-4scale_r50_8xb2-12e_coco.py", "DINO is a query-based detector"),
        ("queryinst/queryinst_r50_fpn_1x_coco.py", "QueryInst is a query-based detector"),
        ("htc/htc_r50_fpn_1x_coco.py", r"\(HTC\).*--proposals-only"),
        ("point_rend/point-rend_r50-caffe_fpn_ms-1x_coco.py", "PointRend.*--proposals-only"),
        ("faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco.py", "soft-NMS"),
        ("guided_anchoring/ga-rpn_r50_fpn_1x_coco.py", "GARPNHead"),
        ("double_heads/dh-faster-rcnn_r50_fpn_1x_coco.py", "DoubleHeadRoIHead"),
        ("legacy_1.x/faster-rcnn_r50_fpn_1x_coco_v1.py", "LegacyAnchorGenerator"),
        ("carafe/faster-rcnn_r50_fpn-carafe_1x_coco.py", "CARAFEPack"),
    ],
)
def test_another_architecture_is_refused_by_its_name(config, words):
    with pytest.raises(InputError, match=words):
        load_source(ZOO / config, random_weights=True)


def test_the_advice_to_export_only_proposals_applies():
    source = load_source(ZOO / "htc/htc_r50_fpn_1x_coco.py", random_weights=True, proposals_only=True)
    assert source.spec.kind == "proposer"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save(model_of("mask"), tmp_path_factory.mktemp("mask"))[0]


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        (f"{_HEAD}.bbox_coder.target_means", [0.1, 0, 0, 0], "target_means"),
        (f"{_HEAD}.bbox_coder.clip_border", False, "clip_border"),
        (f"{_HEAD}.bbox_coder.add_ctr_clamp", True, "add_ctr_clamp"),
        (f"{_HEAD}.bbox_coder", {"type": "TBLRBBoxCoder"}, "TBLRBBoxCoder"),
        (f"{_HEAD}.loss_cls", {"type": "SeesawLoss", "num_classes": 4}, "SeesawLoss"),
        (f"{_HEAD}.with_reg", False, "no deltas"),
        ("model.roi_head.bbox_roi_extractor.roi_layer.pool_mode", "max", "pool_mode"),
        ("model.roi_head.mask_roi_extractor.roi_layer", {"type": "RoIPool", "output_size": 14}, "RoIPool"),
        ("model.rpn_head.loss_cls.use_sigmoid", False, "softmax RPN"),
        (f"{_TEST}.nms.class_agnostic", True, "class_agnostic"),
        (f"{_TEST}.max_per_img", -1, "unlimited"),
        (f"{_TEST}.mask_thr_binary", 0.3, "mask_thr_binary"),
        (f"{_PIPELINE}.1.interpolation", "bicubic", "bicubic"),
        (f"{_PIPELINE}.1", {"type": "TestTimeAug", "transforms": []}, "test-time augmentation"),
        (f"{_PIPELINE}.2", {"type": "RandomFlip", "prob": 1.0}, "RandomFlip"),
    ],
)
def test_a_setting_that_gives_other_boxes_is_refused(config, key, value, words):
    with pytest.raises(InputError, match=words):
        load_source(config, overrides={key: value}, random_weights=True)


def test_rotated_boxes_are_refused(config, tmp_path):
    (tmp_path / "rotated.py").write_text(f"_base_ = {str(config)!r}\ndefault_scope = 'mmrotate'\n")
    with pytest.raises(InputError, match="rotated boxes"):
        load_source(tmp_path / "rotated.py", random_weights=True)


class _OwnLoss(StandardRoIHead):
    def loss(self, *arguments):
        return {}

    def predict(self, *arguments, **options):
        return super().predict(*arguments, **options)


class _DropsHugeBoxes(StandardRoIHead):
    def predict(self, *arguments, **options):
        return [found[found.bboxes[:, 2] < 5000] for found in super().predict(*arguments, **options)]


def test_a_subclass_is_accepted_only_if_its_inference_is_the_same():
    model = deepcopy(model_of("faster"))
    model.roi_head.__class__ = _OwnLoss
    assert load_source(model).spec.steps == load_source(model_of("faster")).spec.steps
    model.roi_head.__class__ = _DropsHugeBoxes
    with pytest.raises(InputError, match=r"_DropsHugeBoxes.*predict"):
        load_source(model)


@pytest.mark.parametrize("name", ["roi_heads.bbox_heads.bbox_head.multiclass_nms", "dense_heads.rpn_head.batched_nms"])
def test_a_patched_function_is_refused(name, monkeypatch):
    model = model_of("faster")
    monkeypatch.setattr(f"mmdet.models.{name}", lambda *arguments: None)
    with pytest.raises(InputError, match="patched"):
        load_source(model)

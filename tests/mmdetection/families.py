"""A narrow config of each family. Each also carries some of the layers that need care, to save exports."""

from functools import cache

from support.comparing import assert_match
from support.mmdetection import WIDTH, narrowed, seeded_model, stages

FASTER = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
MASK = "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"
CASCADE = "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py"


def faster():
    """With PAFPN and deformable convolutions v2."""
    config = narrowed("pafpn/faster-rcnn_r50_pafpn_1x_coco.py")
    config.model.backbone.update(dcn={"type": "DCNv2", "deform_groups": 2}, stage_with_dcn=(False, False, True, True))
    return config


def mask():
    """With GroupNorm, weight standardisation and GCNet's blocks."""
    config = narrowed("gn+ws/mask-rcnn_r50_fpn_gn-ws-all_2x_coco.py")
    for part in (config.model.backbone, config.model.neck, *stages(config, "bbox_head", "mask_head")):
        part.norm_cfg = {"type": "GN", "num_groups": 2}
    config.model.backbone.plugins = [
        {
            "cfg": {"type": "ContextBlock", "ratio": 0.25},
            "stages": (False, False, True, False),
            "position": "after_conv3",
        }
    ]
    return config


def cascade():
    """With deformable convolutions v1, and a middle stage that moves each box by its best class."""
    config = narrowed(CASCADE)
    config.model.backbone.update(dcn={"type": "DCN", "deform_groups": 1}, stage_with_dcn=(False, False, True, False))
    config.model.roi_head.bbox_head[1].reg_class_agnostic = False
    return config


def c4():
    """With Caffe's BGR pixels. The shared head's width follows from its stage."""
    config = narrowed("mask_rcnn/mask-rcnn_r50-caffe-c4_1x_coco.py")
    model = config.model
    model.backbone.base_channels = 16
    model.rpn_head.in_channels = model.roi_head.bbox_roi_extractor.out_channels = 256
    model.roi_head.shared_head.update(depth=model.backbone.depth, stage=1)
    model.roi_head.bbox_head.in_channels = model.roi_head.mask_head.in_channels = 512
    model.test_cfg.rpn.max_per_img, model.test_cfg.rcnn.max_per_img = 30, 10
    return config


def swin():
    config = narrowed(MASK)
    config.model.backbone = {
        "type": "SwinTransformer",
        "embed_dims": WIDTH,
        "depths": (1, 2, 1, 2),  # every second block shifts its windows
        "num_heads": (1, 2, 2, 4),
        "mlp_ratio": 1,
    }
    return config


FAMILIES = {family.__name__: family for family in (faster, mask, cascade, c4, swin)}


@cache
def model_of(family):
    """Do not change it."""
    return seeded_model(FAMILIES[family]())


def assert_same(actual, expected):
    """Every detection. A mask's pixel may lie at one half exactly, and in a sliver one pixel is a large share."""
    assert_match(actual, expected, least=1, pixels=0.05, score=1e-3, stray_pixels=1)

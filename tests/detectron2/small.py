"""Narrow detectron2 models with seeded weights, as the files that their users have, and detectron2's own inference."""

import pickle
from functools import cache

import numpy as np
import torch
import yaml
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data.transforms import AugInput
from detectron2.engine import DefaultPredictor
from detectron2.layers import ModulatedDeformConv
from detectron2.modeling import build_model
from torch.nn.functional import conv2d, grid_sample

from support import seeded
from support.comparing import assert_match, found, from_runtime, portrait
from support.seeded_detectron2 import spread

BASE = """
VERSION: 2
MODEL:
  MASK_ON: true
  PIXEL_STD: [57.375, 57.12, 58.395]
  BACKBONE: {NAME: build_resnet_fpn_backbone}
  RESNETS: {STEM_OUT_CHANNELS: 8, RES2_OUT_CHANNELS: 16, WIDTH_PER_GROUP: 4, OUT_FEATURES: [res2, res3, res4, res5]}
  FPN: {IN_FEATURES: [res2, res3, res4, res5], OUT_CHANNELS: 16}
  ANCHOR_GENERATOR: {SIZES: [[32], [64], [128], [256], [512]]}
  RPN: {IN_FEATURES: [p2, p3, p4, p5, p6], PRE_NMS_TOPK_TEST: 300, POST_NMS_TOPK_TEST: 100}
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: [p2, p3, p4, p5], NUM_CLASSES: 4}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, FC_DIM: 32, POOLER_RESOLUTION: 7}
  ROI_MASK_HEAD: {NUM_CONV: 1, CONV_DIM: 8}
  ROI_KEYPOINT_HEAD: {CONV_DIMS: [8], NUM_KEYPOINTS: 5, POOLER_RESOLUTION: 7}
INPUT: {MIN_SIZE_TEST: 224, MAX_SIZE_TEST: 360}
TEST: {DETECTIONS_PER_IMAGE: 30}
SOLVER:
  STEPS: (210000, 250000)
"""


def _one_level(name):
    return {
        "BACKBONE": {"NAME": "build_resnet_backbone"},
        "ANCHOR_GENERATOR": {"SIZES": [[32, 64, 128]]},
        "RPN": {"IN_FEATURES": [name], "POST_NMS_TOPK_TEST": 40},
    }


FAMILIES = {
    "mask": {},
    "cascade-modulated": {
        "ROI_HEADS": {"NAME": "CascadeROIHeads"},
        "ROI_BOX_HEAD": {"CLS_AGNOSTIC_BBOX_REG": True},
        "RESNETS": {"DEFORM_ON_PER_STAGE": [False] * 3 + [True], "DEFORM_MODULATED": True, "DEFORM_NUM_GROUPS": 2},
    },
    "c4-deformable": _one_level("res4")
    | {
        "RESNETS": {"OUT_FEATURES": ["res4"], "DEFORM_ON_PER_STAGE": [False, True, False, False]},
        "ROI_HEADS": {"NAME": "Res5ROIHeads", "IN_FEATURES": ["res4"]},
        "ROI_BOX_HEAD": {"POOLER_RESOLUTION": 14},
        "ROI_MASK_HEAD": {"NUM_CONV": 0},
    },
    "dc5-keypoints": _one_level("res5")
    | {
        "KEYPOINT_ON": True,
        "RESNETS": {"OUT_FEATURES": ["res5"], "RES5_DILATION": 2},
        "ROI_HEADS": {"IN_FEATURES": ["res5"], "NUM_CLASSES": 1},
    },
}
_LAZY_BASE = """
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec

from tests.detectron2 import transformers

dataloader = model_zoo.get_config("common/data/coco.py").dataloader
dataloader.train.mapper.image_format = "RGB"
dataloader.test.mapper.augmentations[0].update(short_edge_length=160, max_size=256)
model = model_zoo.get_config("common/models/mask_rcnn_fpn.py").model
model.pixel_std = [58.395, 57.12, 57.375]
model.backbone.update(out_channels=16, bottom_up=L(transformers.Swin)(), in_features=["res2", "res3", "res4", "res5"])
model.proposal_generator.update(pre_nms_topk=(300, 300), post_nms_topk=(100, 100))
model.proposal_generator.head.in_channels = 16
heads = model.roi_heads
heads.num_classes = 4
heads.box_head.update(input_shape=ShapeSpec(16, 7, 7), fc_dims=[32], conv_dims=[8])
heads.box_predictor.update(input_shape=ShapeSpec(32), test_topk_per_image=30)
heads.mask_head.update(input_shape=ShapeSpec(16, 14, 14), conv_dims=[8, 8])
"""
LAZY_FAMILIES = {
    "swin": "",
    "vit": """
from detectron2.config import LazyCall as L
from tests.detectron2 import transformers
model.backbone = L(transformers.FixedSizeViT)(side=256)
""",
}


@cache
def photos():
    """A real photo upright, cut wide, and tiny."""
    real = portrait()
    return [np.array(photo) for photo in (real, real.crop((0, 90, 511, 333)), real.resize((61, 97)))]


def write_files(folder, family="mask"):
    """The config, and a checkpoint: a YAML's as detectron2's model zoo has it, a LazyConfig's as training saves it."""
    torch.manual_seed(0)
    if family in LAZY_FAMILIES:
        (folder / "base.py").write_text(_LAZY_BASE)
        (folder / "small.py").write_text(f"from .base import dataloader, model\n{LAZY_FAMILIES[family]}")
        model = spread(instantiate(LazyConfig.load(str(folder / "small.py")).model), seeded.photo(160, 224))
        DetectionCheckpointer(model, str(folder), save_to_disk=True).save("model_final", iteration=7)
        return folder / "small.py", folder / "model_final.pth"
    (folder / "base.yaml").write_text(BASE)
    (folder / "small.yaml").write_text(yaml.safe_dump({"_BASE_": "base.yaml", "MODEL": FAMILIES[family]}))
    model = spread(build_model(_read(folder / "small.yaml", {})), seeded.photo())
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    (folder / "small.pkl").write_bytes(pickle.dumps({"model": weights, "__author__": "tests"}, protocol=2))
    return folder / "small.yaml", folder / "small.pkl"


def _read(config, settings):
    cfg = get_cfg()
    cfg.merge_from_file(str(config))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", *(item for pair in settings.items() for item in pair)])
    return cfg


def predictor(config, weights, overrides=None):
    """detectron2's own way from those files to a model. With no `weights`, they are seeded random ones."""
    if str(config).endswith(".py"):
        return LazyPredictor(config, weights)
    torch.manual_seed(0)
    return DefaultPredictor(_read(config, {"MODEL.WEIGHTS": str(weights or ""), **(overrides or {})}))


class LazyPredictor:
    """What detectron2's test loader and evaluation loop do with a LazyConfig. It takes BGR, as DefaultPredictor."""

    def __init__(self, config, weights):
        cfg = LazyConfig.load(str(config))
        self.model, self.mapper = instantiate(cfg.model).eval(), instantiate(cfg.dataloader.test.mapper)
        DetectionCheckpointer(self.model).load(str(weights))

    @torch.no_grad()
    def __call__(self, photo):
        given = AugInput(photo[:, :, ::-1] if self.mapper.image_format == "RGB" else photo)
        self.mapper.augmentations(given)
        image = torch.from_numpy(given.image.transpose(2, 0, 1).copy())
        return self.model([{"image": image, "height": photo.shape[0], "width": photo.shape[1]}])[0]


class ModulatedByDefinition(ModulatedDeformConv):
    """detectron2 has this layer for CUDA only. Here it is written out, with no code that the product uses."""

    def forward(self, maps, offsets, weights):
        (height, width), groups = maps.shape[2:], self.deformable_groups
        offsets, weights = offsets.unflatten(1, (groups, 9, 2)), weights.unflatten(1, (groups, 9))
        rows, columns = (torch.arange(side) * self.stride - self.padding for side in offsets.shape[-2:])
        total = 0
        for tap in range(9):
            y = rows[:, None] + tap // 3 * self.dilation + offsets[:, :, tap, 0]
            x = columns + tap % 3 * self.dilation + offsets[:, :, tap, 1]
            grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1).flatten(0, 1)
            sampled = grid_sample(maps.unflatten(1, (groups, -1)).flatten(0, 1), grid, align_corners=False)
            sampled = (sampled.unflatten(0, (-1, groups)) * weights[:, :, tap, None]).flatten(1, 2)
            total = total + conv2d(sampled, self.weight[:, :, tap // 3, tap % 3, None, None], groups=self.groups)
        return self.norm(total)


def on_a_cpu(theirs):
    for part in theirs.model.modules():
        if type(part) is ModulatedDeformConv:
            part.__class__ = ModulatedByDefinition
    return theirs


def instances(model, photos):
    return [model(photo[:, :, ::-1])["instances"] for photo in photos]


def as_found(result):
    if not hasattr(result, "get_fields"):
        return from_runtime(result)
    return found(result.pred_boxes.tensor, result.scores, result.pred_classes, result.get_fields().get("pred_masks"))


def predict(model, photos):
    return [as_found(result) for result in instances(model, photos)]


def assert_same(actual, expected):
    """`expected` are detectron2's Instances, and `actual` either those or our Detections."""
    for result, instances in zip(actual, expected, strict=True):
        ours, theirs = as_found(result), as_found(instances)
        assert_match([ours._replace(masks=None)], [theirs._replace(masks=None)], least=1, pixels=0.05, score=1e-4)
        distances = abs(ours.boxes - theirs.boxes[:, None]).max(2) + abs(ours.scores - theirs.scores[:, None])
        partners = distances.argmin(1)
        if theirs.masks is not None:  # rounding may take a pixel across the threshold
            differing = np.unpackbits(ours.masks[partners] ^ theirs.masks, -1).sum((1, 2))
            areas = np.unpackbits(theirs.masks, -1).sum((1, 2))
            assert (differing <= 2 + areas / 1000).all()
        if instances.has("pred_keypoints"):
            points = result.pred_keypoints.numpy() if hasattr(result, "get_fields") else result.keypoints
            errors = abs(points[partners] - instances.pred_keypoints.numpy())
            # A point is the highest cell of a map, and rounding may prefer another of nearly that height.
            assert (errors[..., :2].max(2) < 0.05).mean() > 0.98 and errors[..., 2].max() < 1e-3

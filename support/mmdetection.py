"""mmdetection's own configs, narrowed or as they are, with seeded weights whose scores spread."""

import warnings
from functools import cache
from pathlib import Path

import mmdet
import numpy as np
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.models.backbones import ResNet
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck
from mmengine.config import Config
from mmengine.registry import init_default_scope

from support import seeded
from support.comparing import found, portrait

ZOO = Path(mmdet.__file__).parent / ".mim/configs"
WIDTH = 16
_SHALLOW = 14  # a depth of our own, with one block in each stage
_FEW_BLOCKS = 6
_DEVIATIONS = {"rpn_reg": 0.06, "fc_reg": 0.5, "fc_cls": 2.0, "conv_logits": 2.0, "conv_offset": 0.7}

ResNet.arch_settings[_SHALLOW] = (Bottleneck, (1, 1, 1, 1))


@cache
def photos():
    """Three shapes of one real photo."""
    picture = portrait()
    return [np.array(view) for view in (picture, picture.crop((0, 90, 509, 401)), picture.resize((131, 97)))]


def read(name):
    return Config.fromfile(ZOO / name, import_custom_modules=False)


def narrowed(name):
    """A ResNet config of the zoo with thin layers, four classes, few boxes and small images."""
    config = read(name)
    model = config.model
    model.backbone.update(depth=_SHALLOW, stem_channels=WIDTH, base_channels=WIDTH // 4)
    if model.get("neck"):
        model.neck.update(in_channels=[WIDTH << stage for stage in range(4)], out_channels=WIDTH)
    model.rpn_head.update(in_channels=WIDTH, feat_channels=WIDTH)
    model.rpn_head.anchor_generator.scales = [scale / 2 for scale in model.rpn_head.anchor_generator.scales]
    model.test_cfg.rpn.update(nms_pre=200, max_per_img=100)
    config.test_dataloader.dataset.pipeline[1].scale = (320, 200)
    if "roi_head" in model:
        model.test_cfg.rcnn.max_per_img = 30
        for head in stages(config, "bbox_head"):
            head.update(in_channels=WIDTH, num_classes=len(seeded.CLASSES))
            head.update({key: WIDTH for key in ("fc_out_channels", "conv_out_channels") if key in head})
        for head in stages(config, "mask_head"):
            head.update(in_channels=WIDTH, conv_out_channels=WIDTH, num_convs=1, num_classes=len(seeded.CLASSES))
        for extractor in stages(config, "bbox_roi_extractor", "mask_roi_extractor"):
            extractor.update(out_channels=WIDTH, finest_scale=20)
    return config


def stages(config, *names):
    """Those sections of the RoI head. A cascade has a list of them."""
    sections = [config.model.roi_head.get(name) for name in names]
    return [stage for section in sections if section for stage in (section if isinstance(section, list) else [section])]


def seeded_model(config):
    """From mmdetection's own `init_detector`."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        model = init_detector(config.copy(), palette="random", device="cpu")
    del model.dataset_meta["classes"]  # COCO's, whatever the model
    return spread(model, photos()[0])


def spread(model, picture):
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if not weight.any() and not name.endswith("bias"):  # as offsets and position biases start
            weight.data.normal_(0, 0.2, generator=random)
    blocks = [block for block in model.backbone.modules() if isinstance(block, BasicBlock | Bottleneck)]
    if len(blocks) > _FEW_BLOCKS:  # as in a trained network, each adds little; otherwise depth magnifies rounding
        for block in blocks:
            (block.norm3 if isinstance(block, Bottleneck) else block.norm2).weight.data.fill_(0.125)
    init_default_scope("mmdet")
    return seeded.spread(model, picture, lambda photo: predict(model, [photo]), _DEVIATIONS)


def save(model, folder):
    """Its merged config, and its weights."""
    config, weights = Path(folder, "config.py"), Path(folder, "weights.pth")
    config.write_text("".join(f"{key} = {value!r}\n" for key, value in model.cfg.to_dict().items()))
    torch.save({"state_dict": model.state_dict()}, weights)
    return config, weights


def predict(model, rgb_photos):
    """What mmdetection's own `inference_detector` finds."""
    results = [inference_detector(model, np.ascontiguousarray(photo[..., ::-1])).pred_instances for photo in rgb_photos]
    return [found(rows.bboxes, rows.scores, rows.labels, rows.get("masks")) for rows in results]

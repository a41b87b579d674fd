"""A maskrcnn-benchmark config and checkpoint as a source."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from rpnkit.errors import InputError
from rpnkit.frameworks.live.frameworkless import PlainSteps
from rpnkit.frameworks.live.refusals import describe_error, refuse
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.frameworks.maskrcnn_benchmark import heads
from rpnkit.frameworks.maskrcnn_benchmark.backbones import backbone
from rpnkit.frameworks.maskrcnn_benchmark.config import CLASSES, DIALECT, Config
from rpnkit.frameworks.maskrcnn_benchmark.layers import Layers
from rpnkit.frameworks.source import Source
from rpnkit.reference import Detector
from rpnkit.spec import DetectionSpec, ModelSpec, PreprocessSpec, RoiAlignSpec, standard_steps

_ANCHORS = "rpn.anchor_generator.cell_anchors."
_CLASS_SCORES = "roi_heads.box.predictor.cls_score.weight"
_BRANCHES = {"mask": ("MODEL.MASK_ON", heads.mask_head), "keypoint": ("MODEL.KEYPOINT_ON", heads.keypoint_head)}


def config_source(
    path: str,
    config: Mapping[str, Any],
    checkpoint: Checkpoint | None,
    overrides: Mapping[str, Any],
    proposals_only: bool,
) -> Source:
    # People give the class count on the trainer's command line, and deploy with the zoo's config file.
    scores = checkpoint.tensors.get(_CLASS_SCORES) if checkpoint else None
    counted = {CLASSES: len(scores)} if scores is not None and scores.ndim == 2 else {}
    try:
        layers = Layers(Config(config, counted | dict(overrides)))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # so that `verify` builds the same random weights as `export` did
            detector = _detector(layers, proposals_only or layers.config["MODEL.RPN_ONLY"]).eval()
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except RuntimeError as error:  # PyTorch's word for a failed allocation
        raise InputError(
            f"{path}: its networks cannot be built ({describe_error(error)}). Check their widths."
        ) from error
    if checkpoint:
        # A head that the config has, and that the user switched off, may stay in the checkpoint.
        unused = [f"roi_heads.{name}." for name, (key, _) in _BRANCHES.items() if overrides.get(key) is False]
        spare = (_ANCHORS, *(unused if detector.spec.detections else ["roi_heads."]))
        needed = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(spare)}
        replace(checkpoint, tensors=needed).load_into(layers.stored)
        _require_same_anchors(path, checkpoint, detector.spec)
    return replace(Source.of_detector(detector, PlainSteps(detector, detector.spec)), reference_is_ours=True)


def _detector(layers: Layers, proposals_only: bool) -> Detector:
    config, body = layers.config, backbone(layers)
    if not min(2, body.levels) <= config.proposals.levels <= body.levels:
        config.reject("MODEL.RPN.ANCHOR_STRIDE", f"a list of {body.levels}, as the backbone has that many maps")
    networks: dict[str, nn.Module] = {"backbone": body, "rpn_head": heads.RpnHead(layers)}
    specs: dict[str, Any] = {}
    if not proposals_only:
        trunk = heads.box_trunk(layers)
        networks["box_head"] = heads.BoxHead(layers, trunk)
        specs = {"box_pooling": _pooling(config, trunk.pooler, body.levels), "detections": _detections(config)}
        for name, (switch, build) in _BRANCHES.items():
            if config[switch]:
                head = build(layers, trunk)
                networks[f"{name}_head"] = head.network
                specs[f"{name}_pooling"] = _pooling(config, head.pooler, body.levels)
    return Detector(
        ModelSpec(steps=standard_steps(config.proposals, **specs), preprocess=_preprocess(config)), networks
    )


def _preprocess(config: Config) -> PreprocessSpec:
    in_bytes = config["INPUT.TO_BGR255"]
    return PreprocessSpec.from_dict(
        {
            "resize": "pillow-bilinear",
            "size_rule": DIALECT,
            "min_size": config.size("INPUT.MIN_SIZE_TEST"),
            "max_size": config["INPUT.MAX_SIZE_TEST"],
            "channels": 3,
            "channel_order": "BGR" if in_bytes else "RGB",
            "pixel_scale": 1.0 if in_bytes else 1 / 255,
            "mean": config["INPUT.PIXEL_MEAN"],
            "std": config["INPUT.PIXEL_STD"],
            "size_divisible": max(config["DATALOADER.SIZE_DIVISIBILITY"], 1),
        }
    )


def _pooling(config: Config, section: str, levels: int) -> RoiAlignSpec:
    """The scales go with the backbone's first maps, whatever their true strides."""
    scales = config[f"{section}.POOLER_SCALES"]
    finest = round(1 / scales[0]) if 1e-6 < scales[0] <= 1 else 1
    strides = [finest << level for level in range(len(scales))]
    if len(scales) > levels or finest.bit_count() != 1 or list(scales) != [1 / stride for stride in strides]:
        config.reject(f"{section}.POOLER_SCALES", f"at most {levels} of 1/4, 1/8, 1/16 and so on, with none left out")
    return RoiAlignSpec.from_dict(
        {
            "dialect": DIALECT,
            "features": list(range(len(scales))),
            "strides": strides,
            "output_size": config[f"{section}.POOLER_RESOLUTION"],
            "sampling_ratio": max(config[f"{section}.POOLER_SAMPLING_RATIO"], 0),
            "aligned": False,
        }
    )


def _detections(config: Config) -> DetectionSpec:
    if config["MODEL.ROI_HEADS.DETECTIONS_PER_IMG"] <= 0:
        refuse(
            "an unlimited number of detections", "Outputs have a fixed size: set MODEL.ROI_HEADS.DETECTIONS_PER_IMG."
        )
    return DetectionSpec.from_dict(
        {
            "dialect": DIALECT,
            "num_classes": config[CLASSES] - 1,
            "box_weights": config["MODEL.ROI_HEADS.BBOX_REG_WEIGHTS"],
            "class_agnostic_boxes": config["MODEL.CLS_AGNOSTIC_BBOX_REG"],
            "score_thresh": config["MODEL.ROI_HEADS.SCORE_THRESH"],
            "nms_thresh": max(config["MODEL.ROI_HEADS.NMS"], 0),
            "nms_inclusive": config.proposals.nms_inclusive,  # one kernel serves both stages
            "max_detections": config["MODEL.ROI_HEADS.DETECTIONS_PER_IMG"],
        }
    )


def _require_same_anchors(path: str, checkpoint: Checkpoint, spec: ModelSpec) -> None:
    """The framework uses the anchors that a checkpoint holds, in place of those of the config."""
    for level in range(spec.proposals.levels):
        stored, computed = (
            checkpoint.tensors.get(f"{_ANCHORS}{level}"),
            torch.tensor(spec.proposals.cell_anchors(level)),
        )
        if stored is not None and (stored.shape != computed.shape or not torch.allclose(stored, computed.to(stored))):
            raise InputError(
                f"{checkpoint.path} was trained with other anchors than {path} gives. Set MODEL.RPN.ANCHOR_SIZES, "
                "ASPECT_RATIOS and ANCHOR_STRIDE as they were in training, or give the config.yml beside it."
            )

"""Building an mmdetection model from its config. `init_weights` is never called, so nothing is downloaded."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope
from mmengine.utils import get_object_from_string, import_modules_from_strings
from torch import Tensor, nn

from rpnkit.errors import InputError, RequirementError, unknown_name
from rpnkit.frameworks.live.refusals import describe_error, refuse
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.frameworks.mmdetection.architectures import require_two_stage
from rpnkit.spec import limits
from rpnkit.spec.configs.mmdetection import SOFT_NMS_KEYS
from rpnkit.spec.configs.python_files import load_python

_INFERENCE = ("model.", "test_dataloader.")
_REPLACED = ("model.rpn_head.test_cfg", "model.roi_head.test_cfg")
_CLASS_SCORES = ("roi_head.bbox_head.fc_cls.weight", "roi_head.bbox_head.0.fc_cls.weight")
_MASK_LOGITS = ("roi_head.mask_head.conv_logits.weight", "roi_head.mask_head.0.conv_logits.weight")
_OWN_PARTS = "If it has parts of your own, name their module in the config's custom_imports."


def read_config(path: str, overrides: Mapping[str, Any]) -> Config:
    """The file over its bases, under `overrides`, with the modules that it names imported."""
    data = load_python(Path(path))
    if not isinstance(data.get("model"), Mapping) or "type" not in data["model"]:
        raise InputError(f"{path} has no `model` with a type. If it builds one, name the function: {path}:function.")
    if "img_norm_cfg" in data and "data_preprocessor" not in data["model"]:
        refuse(f"{path}, a config of mmdetection 2", "Convert it to version 3, whose models take the same weights.")
    try:
        import_modules_from_strings(**data.get("custom_imports") or {"imports": None})
    except ImportError as error:
        raise RequirementError(
            f"The custom_imports of {path} failed: {error}. Install that package, or add its folder to PYTHONPATH."
        ) from error
    for key, value in overrides.items():
        _override(data, key, value)
    return Config(_runnable(data))


def _override(data: dict[str, Any], key: str, value: Any) -> None:
    if not key.startswith(_INFERENCE):
        raise InputError(
            f"With weights, --set takes scale, or a key under {' or '.join(_INFERENCE)}, such as "
            f"model.test_cfg.rcnn.score_thr, and not {key!r:.80}."
        )
    if key.startswith(_REPLACED):
        raise InputError(f"--set {key:.120} would do nothing: the heads take their settings from model.test_cfg.")
    if re.match(r"test_dataloader\.[1-9]", key):
        raise InputError(f"--set {key:.120} would do nothing: of several test sets, only the first is read.")
    section: Any = data
    *path, last = key.split(".")
    for name in path:
        section = section[_place(section, name, key)]
    place = last if _is_read_if_new(section, path, last) else _place(section, last, key)
    section[place] = tuple(value) if last == "scale" and isinstance(value, list) else value
    if path[-1] == "nms" and (last, value) == ("type", "nms"):
        for name in SOFT_NMS_KEYS:
            section.pop(name, None)
    if last == "iou_threshold":
        section.pop("iou_thr", None)  # its older name


def _is_read_if_new(section: Any, path: Sequence[str], name: str) -> bool:
    """A constructor refuses a key that it does not know, but test_cfg has none, and no dataset is built."""
    is_read = path[0] == "model" or "pipeline" in path or name in ("pipeline", "metainfo")
    return is_read and isinstance(section, dict) and "type" in section


def _place(section: Any, name: str, key: str) -> str | int:
    places = range(len(section)) if isinstance(section, list) else section if isinstance(section, dict) else ()
    by_name = {str(place): place for place in places}
    if name not in by_name:
        raise InputError(f"--set {key:.120}: {unknown_name('key', name, by_name)}")
    return by_name[name]


def _runnable(value: Any, key: str = "") -> Any:
    """A config's `value`, changed where a model could not be built from it on one CPU with no network."""
    if isinstance(value, dict):
        return {name: _runnable(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_runnable, value))
    if key == "pretrained" and value is True:
        return False  # timm's backbones download in their constructors
    if key == "type" and value == "MMSyncBN":
        return "BN"  # it needs a process group, and is the same in eval mode
    if key == "type" and isinstance(value, str) and value.count(".") > 1:
        return get_object_from_string(value) or value  # a config that imports its classes has them as full names
    return value


def adopt_class_count(config: Config, checkpoint: Checkpoint) -> None:
    """People set the class count with the trainer's --cfg-options, and deploy with the zoo's config file."""
    scores = _first_of(_CLASS_SCORES, checkpoint)
    if scores is None or scores.ndim != 2 or not 2 <= len(scores) <= limits.MAX_CLASSES + 1:
        return
    box_heads, mask_heads = (_stages(config, name) for name in ("bbox_head", "mask_head"))
    # Seesaw's loss, which keeps a count of its own, has two scores beside the classes'.
    if any("num_classes" in head.get("loss_cls", {}) for head in box_heads):
        return
    for head in box_heads:
        head["num_classes"] = len(scores) - 1
    # A mask head may have more: people often leave it at the zoo's 80.
    masks = _first_of(_MASK_LOGITS, checkpoint)
    for head in mask_heads:
        head["num_classes"] = max(len(scores) - 1, len(masks) if masks is not None and masks.ndim == 4 else 0)


def _first_of(keys: Sequence[str], checkpoint: Checkpoint) -> Tensor | None:
    return next((checkpoint.tensors[key] for key in keys if key in checkpoint.tensors), None)


def _stages(config: Config, name: str) -> list[Any]:
    stages = (config.model.get("roi_head") or {}).get(name) or []
    return stages if isinstance(stages, list) else [stages]


def build(path: str, config: Config, proposals_only: bool) -> nn.Module:
    """The model of `config`, with seeded random weights. Like one from `init_detector`, it has the config as `cfg`."""
    scope, kind = config.get("default_scope") or "mmdet", config.model.type
    if scope == "mmrotate":
        refuse(f"the rotated boxes of {path}", "Boxes must be upright. mmdeploy exports mmrotate's models.")
    try:
        with DefaultScope.overwrite_default_scope(scope), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of deprecated training options
            if detector_class := MODELS.get(kind) if isinstance(kind, str) else kind:
                require_two_stage(detector_class, proposals_only)
            torch.manual_seed(0)  # so that `verify` builds the same random weights as `export` did
            model = MODELS.build(config.model)
    except InputError:
        raise
    except Exception as error:  # a constructor may raise anything
        raise InputError(
            f"mmdetection cannot build the model of {path} ({describe_error(error)}). {_OWN_PARTS}"
        ) from error
    model.cfg = config
    return model

"""Building a detectron2 model from its config and checkpoint. The YAML never meets detectron2's own unsafe loader."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import build_model
from torch import nn

from rpnkit.errors import InputError, unknown_name
from rpnkit.frameworks.live.refusals import refuse
from rpnkit.frameworks.loading.checkpoints import CLASS_SCORES, Checkpoint
from rpnkit.spec import limits
from rpnkit.spec.configs.loading import refuse_unreadable

_CLASSES = "MODEL.ROI_HEADS.NUM_CLASSES"
_INFERENCE = ("MODEL.", "INPUT.", "TEST.")


def read_config(path: str, config: Mapping[str, Any], overrides: Mapping[str, Any]) -> CfgNode:
    """detectron2's defaults, under the keys of `config` that bear on inference, under `overrides`."""
    cfg = get_cfg()
    if config.get("VERSION", cfg.VERSION) != cfg.VERSION:
        raise InputError(f"{path} is not of config VERSION {cfg.VERSION}. Load it in detectron2 and save cfg.dump().")
    known = dict(_flatten(cfg))
    values = {key: value for key, value in _flatten(config) if key.startswith(_INFERENCE)} | dict(overrides)
    refuse_unreadable(values)
    for key, value in values.items():
        if key not in known and "." not in key:
            raise InputError(f"With weights, --set takes detectron2's own keys, such as {_CLASSES}, and not {key!r}.")
        if key not in known:
            raise InputError(f"{path}: {unknown_name('detectron2 key', key, known)}")
        if isinstance(known[key], float) and type(value) is int:
            value = float(value)
        try:
            cfg.merge_from_list([key, value])
        except (ValueError, AssertionError) as error:
            expected = f"like detectron2's default, {known[key]!r}"
            raise InputError(f"{path}: {key} is {value!r:.60}, but must be {expected}.") from error
    cfg.MODEL.DEVICE = "cpu"
    return cfg


def build(path: str, cfg: CfgNode, checkpoint: Checkpoint | None, overrides: Mapping[str, Any]) -> nn.Module:
    """The model of `cfg`, with seeded random weights, and as many classes as `checkpoint` has."""
    if cfg.MODEL.META_ARCHITECTURE not in ("GeneralizedRCNN", "ProposalNetwork"):
        refuse(f"the META_ARCHITECTURE of {path}, {cfg.MODEL.META_ARCHITECTURE}", "It needs a GeneralizedRCNN.")
    if cfg.TEST.AUG.ENABLED:
        refuse(f"the test-time augmentation of {path}", "Do without it: --set TEST.AUG.ENABLED=false.")
    # People set the class count in their training script, and deploy with the zoo's config file.
    if checkpoint and CLASS_SCORES in checkpoint.tensors and _CLASSES not in overrides:
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = checkpoint.num_labels() - 1
    if not 1 <= cfg.MODEL.ROI_HEADS.NUM_CLASSES <= limits.MAX_CLASSES:
        raise InputError(f"{_CLASSES} is {cfg.MODEL.ROI_HEADS.NUM_CLASSES}, but must be 1 to {limits.MAX_CLASSES}.")
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # so that `verify` builds the same random weights as `export` did
            return build_model(cfg)
    except (AssertionError, LookupError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"detectron2 cannot build the model of {path}: {type(error).__name__}: {error}. "
            "If it has parts of your own, build it in a function and give FILE.py:function."
        ) from error


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value

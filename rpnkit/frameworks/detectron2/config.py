"""Building a detectron2 model from its YAML config. The file never meets detectron2's own unsafe loader."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import build_model
from torch import nn

from rpnkit.errors import InputError, unknown_name
from rpnkit.frameworks.detectron2.building import checked_class_count, seeded_build
from rpnkit.frameworks.detectron2.inputs import KEYS
from rpnkit.frameworks.detectron2.other_kinds import refuse_other_kinds
from rpnkit.frameworks.live.refusals import refuse
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.spec.configs.loading import refuse_unreadable
from rpnkit.spec.configs.overrides import parse_value
from rpnkit.spec.configs.settings import flatten, is_misspelling

_CLASSES = "MODEL.ROI_HEADS.NUM_CLASSES"
_ARCHITECTURE = "MODEL.META_ARCHITECTURE"
_INFERENCE = ("MODEL.", "INPUT.", "TEST.")
_PARTS = (_ARCHITECTURE, "MODEL.PROPOSAL_GENERATOR.NAME", "MODEL.ANCHOR_GENERATOR.NAME", "MODEL.ROI_HEADS.NAME")
_STOCK_STAGES = ("MODEL.RPN.", "MODEL.ROI_HEADS.", "MODEL.ROI_BOX_HEAD.")
_SIGMOID = "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE"  # of releases after 0.6
# The weights that a checkpoint has no use for, once the user has set the key on the left.
_LEFT_OUT_BY = {
    "MODEL.MASK_ON": "roi_heads.mask_",
    "MODEL.KEYPOINT_ON": "roi_heads.keypoint_head.",
    _ARCHITECTURE: "sem_seg_head.",
}
_AFTER_PROPOSALS = ("roi_heads.", "sem_seg_head.")


def from_yaml(
    path: str,
    config: Mapping[str, Any],
    checkpoint: Checkpoint | None,
    overrides: Mapping[str, Any],
    proposals_only: bool,
) -> tuple[nn.Module, dict[str, Any], tuple[str, ...]]:
    """The model with seeded random weights, its input settings, and the prefixes of weights that it may leave out."""
    cfg = _read(path, config, overrides, proposals_only)
    if cfg.MODEL.META_ARCHITECTURE not in ("GeneralizedRCNN", "ProposalNetwork", "PanopticFPN"):
        refuse(f"the META_ARCHITECTURE of {path}, {cfg.MODEL.META_ARCHITECTURE}", "It needs a GeneralizedRCNN.")
    if cfg.TEST.AUG.ENABLED:
        refuse(f"the test-time augmentation of {path}", "Do without it: --set TEST.AUG.ENABLED=false.")
    if proposals_only:  # the heads are not built, so they may be a project's own
        cfg.MODEL.META_ARCHITECTURE = "ProposalNetwork"
    heads = cfg.MODEL.ROI_HEADS
    heads.NUM_CLASSES = checked_class_count(_CLASSES, heads.NUM_CLASSES, None if _CLASSES in overrides else checkpoint)
    model = seeded_build(path, lambda: build_model(cfg))
    unused = [prefix for key, prefix in _LEFT_OUT_BY.items() if key in overrides]
    spare = _AFTER_PROPOSALS if cfg.MODEL.META_ARCHITECTURE == "ProposalNetwork" else unused
    built = tuple(model.state_dict())
    spare = [prefix for prefix in spare if not any(name.startswith(prefix) for name in built)]
    return model, {key: cfg.INPUT[key.removeprefix("INPUT.")] for key in KEYS}, tuple(spare)


def _read(path: str, config: Mapping[str, Any], overrides: Mapping[str, Any], proposals_only: bool) -> CfgNode:
    """detectron2's defaults, under the keys of `config` that bear on inference, under `overrides`."""
    cfg = get_cfg()
    if config.get("VERSION", cfg.VERSION) != cfg.VERSION:
        raise InputError(f"{path} is not of config VERSION {cfg.VERSION}. Load it in detectron2 and save cfg.dump().")
    known = dict(flatten(cfg))
    values = {key: value for key, value in flatten(config) if key.startswith(_INFERENCE)} | dict(overrides)
    parts = [*_PARTS, *(["MODEL.ROI_MASK_HEAD.NAME"] if parse_value(values.get("MODEL.MASK_ON")) else [])]
    refuse_other_kinds((str(values.get(key)) for key in parts), proposals_only, from_yaml=True)
    refuse_unreadable(values)
    for key, value in values.items():
        if key in known:
            _set(path, cfg, key, value, known[key])
        elif "." not in key:
            raise InputError(f"With weights, --set takes detectron2's own keys, such as {_CLASSES}, and not {key!r}.")
        elif key in overrides and key not in dict(flatten(config)):
            raise InputError(f"{path}: {unknown_name('detectron2 key', key, known)}")
        else:
            _add_extra(path, cfg, key, parse_value(value), known)
    cfg.MODEL.DEVICE = "cpu"
    return cfg


def _set(path: str, cfg: CfgNode, key: str, value: Any, default: Any) -> None:
    try:
        cfg.merge_from_list([key, float(value) if isinstance(default, float) and type(value) is int else value])
    except (ValueError, AssertionError) as error:
        raise InputError(
            f"{path}: {key} is {value!r:.60}, but must be like detectron2's default, {default!r}."
        ) from error


def _add_extra(path: str, cfg: CfgNode, key: str, value: Any, known: Mapping[str, Any]) -> None:
    """A project's own key. detectron2's parts never read it, but a part that the project has registered may."""
    if meant := [right for right in known if is_misspelling(key, right)]:
        raise InputError(f"{path}: {unknown_name('detectron2 key', key, meant)}")
    if clash := next((right for right in known if right.startswith(f"{key}.") or key.startswith(f"{right}.")), None):
        raise InputError(f"{path}: {key} does not fit detectron2's own key {clash}. Check the file's indentation.")
    if key == _SIGMOID and value:
        refuse(f"{key} in {path}", "The installed detectron2 lacks that key. Use the environment that trained it.")
    if key.startswith(_STOCK_STAGES) and "NMS" in key and (value is True or "soft" in str(value).lower()):
        refuse(
            f"{key} in {path}, which asks a fork of detectron2 for another kind of NMS, such as soft-NMS",
            f"--set {key}=null gives ordinary NMS, and so other boxes.",
        )
    # The project's own script may read these around the model, where nothing would show that they were passed over.
    if value and not key.startswith(("MODEL.", "TEST.AUG.")) and "TEST" in key:
        refuse(
            f"{key} in {path}, which is not detectron2's own key and may change how photos are tested",
            f"If it does not, pass --set {key}=null.",
        )
    *sections, name = key.split(".")
    for section in sections:
        cfg = cfg.setdefault(section, CfgNode())
        if not isinstance(cfg, CfgNode):
            raise InputError(f"{path}: {key} lies inside {section}, which is a value and not a section.")
    cfg[name] = value

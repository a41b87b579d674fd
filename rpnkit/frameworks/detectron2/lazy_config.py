"""Building a detectron2 model from a LazyConfig. Its test loader says how photos are prepared."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import instantiate
from detectron2.data.transforms import Resize, ResizeShortestEdge
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from PIL import Image
from torch import nn

from rpnkit.errors import InputError
from rpnkit.frameworks.detectron2.building import checked_class_count, seeded_build
from rpnkit.frameworks.detectron2.inputs import FIXED_SIZE, FORMAT, KEYS, MAX_SIZE, MIN_SIZE
from rpnkit.frameworks.detectron2.other_kinds import refuse_other_kinds
from rpnkit.frameworks.live.refusals import describe_error, refuse
from rpnkit.frameworks.loading.checkpoints import Checkpoint
from rpnkit.spec.configs.lazy_configs import load_lazy, target_name

_CLASSES = "model.roi_heads.num_classes"
_MAPPER = "dataloader.test.mapper"
_OWN_MAPPER = (
    "If it prepares photos as DatasetMapper does, give the model as FILE.py:function, with --set for the sizes."
)


def from_lazy(
    path: str, checkpoint: Checkpoint | None, overrides: Mapping[str, Any], proposals_only: bool
) -> tuple[nn.Module, dict[str, Any]]:
    """The model with seeded random weights, and those of its input settings that the file or `overrides` state."""
    config = load_lazy(path)
    try:
        if isinstance(loaders := OmegaConf.select(config, "dataloader.test"), ListConfig):  # several test sets
            config.dataloader.test = loaders[0]
        for key, value in overrides.items():
            if key not in KEYS:
                _set(config, key, value)
        refuse_other_kinds([target_name(config.model)], proposals_only)
        if (classes := OmegaConf.select(config, _CLASSES)) is not None:
            _set(
                config, _CLASSES, checked_class_count(_CLASSES, classes, None if _CLASSES in overrides else checkpoint)
            )
        inputs = _input_settings(path, OmegaConf.select(config, _MAPPER))
    except OmegaConfBaseException as error:
        raise InputError(f"{path} has a value that cannot be worked out ({describe_error(error)}).") from error
    if FIXED_SIZE in inputs and (sizes := [key for key in (MIN_SIZE, MAX_SIZE) if key in overrides]):
        raise InputError(f"--set {sizes[0]} would do nothing, as {path} resizes to one size. Change that Resize.")
    model = seeded_build(path, lambda: instantiate(config.model))
    return model, inputs | {key: value for key, value in overrides.items() if key in KEYS}


def _set(config: DictConfig, key: str, value: Any) -> None:
    """A new name is left to the constructor that gets it, which refuses what it does not know."""
    section = key.rpartition(".")[0]
    is_read = key.startswith(("model.", f"{_MAPPER}."))
    if not is_read or not isinstance(OmegaConf.select(config, section), DictConfig | ListConfig):
        raise InputError(
            f"--set {key} names nothing in this LazyConfig's model or {_MAPPER}. "
            f"It takes keys such as {_CLASSES}, and {', '.join(KEYS)}."
        )
    OmegaConf.update(config, key, value, merge=False)


def _input_settings(path: str, mapper: DictConfig | None) -> dict[str, Any]:
    if mapper is None:
        return {}
    if target_name(mapper) != "DatasetMapper":
        refuse(f"{_MAPPER} in {path}, which is {target_name(mapper)}", _OWN_MAPPER)
    steps = seeded_build(path, lambda: list(instantiate(mapper.augmentations)))
    settings = {FORMAT: mapper.get("image_format")}
    if not steps:
        return settings | {MIN_SIZE: 0, MAX_SIZE: 1333}
    resize = steps[0]
    if len(steps) == 1 and getattr(resize, "interp", None) == Image.Resampling.BILINEAR:
        if type(resize) is Resize:
            return settings | {MIN_SIZE: 0, MAX_SIZE: max(resize.shape), FIXED_SIZE: resize.shape}
        if type(resize) is ResizeShortestEdge and len(set(resize.short_edge_length)) == 1:
            return settings | {MIN_SIZE: resize.short_edge_length[0], MAX_SIZE: resize.max_size}
    refuse(
        f"{_MAPPER}.augmentations in {path} ({', '.join(type(step).__name__ for step in steps)})",
        "It needs one bilinear ResizeShortestEdge to one size, one bilinear Resize, or none.",
    )

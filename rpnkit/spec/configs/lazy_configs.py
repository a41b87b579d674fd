"""detectron2's LazyConfig files. They are Python, and are run as detectron2 itself runs them."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from rpnkit.errors import InputError, RequirementError
from rpnkit.files import StrPath
from rpnkit.spec.configs.detectron2 import ARCHITECTURES, per_level
from rpnkit.spec.configs.settings import Settings

_RPN = "model.proposal_generator"
_HARMLESS = {
    f"{_RPN}.": """in_features head anchor_matcher batch_size_per_image positive_fraction anchor_boundary_thresh
    loss_weight box_reg_loss_type smooth_l1_beta"""
}


def load_lazy(path: StrPath) -> Any:
    """The config as detectron2 loads it. It has a `model`."""
    if find_spec("detectron2") is None:
        raise RequirementError(
            f"{path} is a LazyConfig, which needs detectron2, and that is not installed. "
            "Install rpnkit in the environment that trained the model."
        )
    from detectron2.config import LazyConfig
    from detectron2.utils.file_io import PathManager

    PathManager.set_logging(False)  # iopath's usage log is broken, and prints a traceback on the first file
    function_route = f"If it builds a model, name the function, as in {path}:function."
    try:
        config = LazyConfig.load(str(path))
    except ImportError as error:
        raise RequirementError(
            f"{path} imports something that is missing: {error}. Use the environment that trained the model."
        ) from error
    except Exception as error:  # the file is a program, and may raise anything
        fault = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        raise InputError(f"Cannot read {path} as a detectron2 LazyConfig: {fault}. {function_route}") from error
    if "model" not in config or "_target_" not in config.model:
        raise InputError(f"{path} has no `model` that is a LazyCall, so it describes no detector. {function_route}")
    return config


def target_name(node: Any) -> str:
    """The bare name of what a LazyCall calls. It holds the class or function, or else its dotted path."""
    target = node.get("_target_") if isinstance(node, Mapping) else node
    return str(getattr(target, "__name__", target)).rpartition(".")[2]


def load_plain(path: StrPath) -> dict[str, Any]:
    """The model's kind and its RPN as plain data."""
    model = load_lazy(path).model
    from omegaconf.errors import OmegaConfBaseException

    try:
        return {
            "model": {"_target_": target_name(model), "proposal_generator": _plain(model.get("proposal_generator"))}
        }
    except OmegaConfBaseException as error:
        raise InputError(f"{path} has a value that cannot be worked out: {str(error).splitlines()[0]}.") from error


def _plain(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: target_name(node) if key == "_target_" else _plain(node[key]) for key in node}
    return [_plain(item) for item in node] if isinstance(node, Sequence) and not isinstance(node, str) else node


def translate(settings: Settings) -> dict[str, Any]:
    settings.insist("model._target_", *ARCHITECTURES, otherwise="that model has no RPN that we know")
    generator, coder = f"{_RPN}.anchor_generator", f"{_RPN}.box2box_transform"
    settings.insist(f"{_RPN}._target_", "RPN", otherwise="the model has no RPN of the ordinary kind")
    settings.insist(
        f"{generator}._target_", "DefaultAnchorGenerator", otherwise="rotated or custom anchors are not supported"
    )
    settings.insist(f"{coder}._target_", "Box2BoxTransform", otherwise="its boxes are decoded in another way")
    strides = settings.numbers(f"{generator}.strides")
    sizes, ratios = (
        per_level(settings.items(f"{generator}.{key}"), len(strides)) for key in ("sizes", "aspect_ratios")
    )
    # Each is a pair, for training and for inference.
    before_nms, after_nms = (settings.items(f"{_RPN}.{key}")[-1] for key in ("pre_nms_topk", "post_nms_topk"))
    fields = settings.copy(
        nms_thresh=(f"{_RPN}.nms_thresh", 0.7),
        min_size=(f"{_RPN}.min_box_size", 0),
        box_weights=(f"{coder}.weights", [1.0] * 4),
        anchor_offset=(f"{generator}.offset", 0.5),
    )
    settings.check_unread(_HARMLESS, closed=[f"{_RPN}."])
    return fields | {
        "dialect": "detectron2",
        "strides": strides,
        "anchor_sizes": sizes,
        "aspect_ratios": ratios[0] if all(row == ratios[0] for row in ratios) else ratios,
        "pre_nms_top_n": before_nms,
        "post_nms_top_n": after_nms,
        "fpn_post_nms_top_n": after_nms,
    }

"""Every form of the SOURCE argument. Each imports only what it uses."""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rpnkit.errors import InputError, RequirementError, require
from rpnkit.files import StrPath
from rpnkit.frameworks.loading.class_names import read_classes
from rpnkit.frameworks.models import OWN_NETWORK_ROUTE, adapter_of
from rpnkit.frameworks.source import Source
from rpnkit.spec import ModelSpec, ProposalSpec
from rpnkit.spec.configs import load_yaml, recognise
from rpnkit.spec.configs.overrides import parse_value

if TYPE_CHECKING:
    from rpnkit.frameworks.loading.checkpoints import Checkpoint

_FUNCTION = re.compile(r"(?P<home>.+\.py|[^\W\d][\w.]*):(?P<name>[^\W\d]\w*)")
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".pkl", ".ckpt", ".safetensors", ".bin")
_FORMS = "A SOURCE is a spec file, a framework's config file, torchvision:NAME, FILE.py:function or module:function."


def load_source(
    source: StrPath,
    weights: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    class_names: StrPath | None = None,
    proposals_only: bool = False,
    random_weights: bool = False,
) -> Source:
    """Read a SOURCE with its options, as the commands do. docs/detectors.md lists the forms and the keys of each."""
    source, overrides = str(source), {key: parse_value(value) for key, value in (overrides or {}).items()}
    if weights is not None and random_weights:
        raise InputError("--weights and --random-weights exclude each other. Give one of them.")
    if Path(source).is_file():
        loaded = _from_file(source, weights, overrides, proposals_only, random_weights)
    elif source.startswith("torchvision:"):
        if weights is None and not random_weights:
            raise InputError(
                f"{source} has no weights, and rpnkit downloads none. Give a checkpoint with --weights FILE, "
                "or --random-weights to time the architecture."
            )
        checkpoint = _checkpoint(source, weights)
        from rpnkit.frameworks.torchvision import stock_source

        loaded = stock_source(source.partition(":")[2], checkpoint, overrides, proposals_only)
    elif match := _FUNCTION.fullmatch(source):
        loaded = _from_function(match["home"], match["name"], _checkpoint(source, weights), overrides, proposals_only)
    else:
        problem = f"{source} is a folder" if Path(source).is_dir() else f"There is no file {source}"
        raise InputError(f"{problem}. {_FORMS}")
    if class_names is None:
        return loaded
    if loaded.spec.detections is None:
        raise InputError(f"--class-names does not apply: {source} gives proposals here, which have no classes.")
    names, ids = read_classes(class_names, loaded.spec.detections)
    return loaded.describe(class_names=names, category_ids=ids)


def _from_file(
    path: str, weights: StrPath | None, overrides: Mapping[str, Any], proposals_only: bool, random_weights: bool
) -> Source:
    suffix = Path(path).suffix.lower()
    if suffix in _CHECKPOINT_SUFFIXES:
        raise InputError(f"{path} is a checkpoint, which holds no architecture. Give it with --weights. {_FORMS}")
    if suffix in (".onnx", ".plan"):
        raise InputError(f"{path} is an exported model, not a SOURCE. {_FORMS}")
    if weights is None and not random_weights:
        spec = ProposalSpec.from_file(path, overrides)
        return Source(ModelSpec.of_postprocessor(spec), spec)
    if suffix == ".py":
        raise InputError(
            f"If {path} builds a model, name the function: {path}:function. If it is an mmdetection config, "
            f"leave the weights out to get the post-processor. {OWN_NETWORK_ROUTE}"
        )
    config, overrides = load_yaml(path), dict(overrides)
    asked = overrides.pop("dialect", None)
    dialect = None if "dialect" in config else asked or recognise(config)
    if dialect != "detectron2":
        raise InputError(
            f"Weights cannot be loaded: {path} is {f'a config of {dialect}' if dialect else 'a spec'}, and only "
            f"detectron2's configs take them. Leave them out to get the post-processor. {OWN_NETWORK_ROUTE}"
        )
    if find_spec("detectron2") is None:
        raise RequirementError(
            f"Building the model of {path} needs detectron2, which is not installed. Install rpnkit in the "
            "environment that trained it, or leave the weights out to get the post-processor."
        )
    checkpoint = _checkpoint(path, weights)
    from rpnkit.frameworks.detectron2 import config_source

    return config_source(path, config, checkpoint, overrides, proposals_only)


def _from_function(
    home: str, name: str, checkpoint: Checkpoint | None, overrides: Mapping[str, Any], proposals_only: bool
) -> Source:
    from rpnkit.frameworks.loading.user_code import call_for_model
    from rpnkit.frameworks.own_network import as_source, proposal_spec

    model = call_for_model(home, name)
    if checkpoint:
        checkpoint.load_into(model)
    if spec := proposal_spec(model):
        return as_source(model, spec, overrides)
    return adapter_of(model).as_source(model, overrides, proposals_only)


def _checkpoint(source: str, weights: StrPath | None) -> Checkpoint | None:
    """Every source that is a network comes this way first."""
    for module in ("torch", "torchvision"):
        require(module, "export", f"The source {source}")
    from rpnkit.frameworks.loading.checkpoints import read_checkpoint

    return None if weights is None else read_checkpoint(weights)

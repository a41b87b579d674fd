"""Every form of the SOURCE argument. Each imports only what it uses."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rpnkit.errors import InputError, RequirementError, require
from rpnkit.files import StrPath
from rpnkit.frameworks.loading.class_names import read_classes
from rpnkit.frameworks.models import ADAPTERS, OWN_NETWORK_ROUTE, adapter_of
from rpnkit.frameworks.source import Source
from rpnkit.spec import ProposalSpec
from rpnkit.spec.configs import load_yaml, python_dialect, recognise
from rpnkit.spec.configs.overrides import parse_value

if TYPE_CHECKING:
    from torch import nn

    from rpnkit.frameworks.loading.checkpoints import Checkpoint

_FUNCTION = re.compile(r"(?P<home>.+\.py|[^\W\d][\w.]*):(?P<name>[^\W\d]\w*)")
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".pkl", ".ckpt", ".safetensors", ".bin")
_FORMS = "A SOURCE is a spec file, a framework's config file, torchvision:NAME, FILE.py:function or module:function."


@dataclass(frozen=True)
class _Weights:
    """The options that say where a model's weights come from."""

    path: StrPath | None
    key: str | None
    random: bool | None

    def read(self, wanted: Collection[str] = ()) -> Checkpoint | None:
        from rpnkit.frameworks.loading.checkpoints import read_checkpoint

        if self.path == "DEFAULT" and not Path(self.path).exists():
            raise InputError(
                "--weights DEFAULT is for a SOURCE of the form torchvision:NAME. Give a checkpoint's path."
            )
        return None if self.path is None else read_checkpoint(self.path, self.key, wanted)


def load_source(
    source: StrPath | nn.Module | ProposalSpec | Source,
    weights: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    class_names: StrPath | Sequence[str] | None = None,
    proposals_only: bool = False,
    random_weights: bool | None = None,
    weights_key: str | None = None,
) -> Source:
    """Read a SOURCE with its options, as the commands do. docs/detectors.md lists the forms and the keys of each.

    A live model is left as it is. `random_weights` is None where the caller has no such option to advise.
    `weights_key` chooses among the checkpoint's sets of weights, such as `model_ema`.
    """
    overrides = {key: parse_value(value) for key, value in (overrides or {}).items()}
    if weights is not None and random_weights:
        raise InputError("--weights and --random-weights exclude each other. Give one of them.")
    if weights is None and weights_key is not None:
        raise InputError("--weights-key chooses within a checkpoint, but none is given. Add --weights FILE.")
    if isinstance(source, str | PathLike):
        loaded = _from_text(str(source), _Weights(weights, weights_key, random_weights), overrides, proposals_only)
    elif weights is not None or random_weights:
        raise InputError(f"Weights do not apply to a {type(source).__name__} object. Load them into the model first.")
    else:
        loaded = _from_object(source, overrides, proposals_only)
    if class_names is None:
        return loaded
    if loaded.spec.detections is None:
        raise InputError("--class-names does not apply: this source gives proposals, which have no classes.")
    names, ids = read_classes(class_names, loaded.spec.detections)
    return loaded.describe(class_names=names, category_ids=ids)


def _from_text(source: str, weights: _Weights, overrides: Mapping[str, Any], proposals_only: bool) -> Source:
    if Path(source).is_file():
        return _from_file(source, weights, overrides, proposals_only)
    if source.startswith("torchvision:"):
        _require_torch(source)
        from rpnkit.frameworks.torchvision import published_file, require_stock_name, stock_source

        name = source.partition(":")[2]
        require_stock_name(name)
        if weights.path is None and not weights.random:
            other_way = "" if weights.random is None else ", or --random-weights to time the architecture"
            raise InputError(
                f"{source} has no weights. Give a checkpoint with --weights FILE, or torchvision's own with "
                f"--weights DEFAULT{other_way}."
            )
        published = published_file(name, weights.path)
        checkpoint = replace(weights, path=published or weights.path).read()
        loaded = stock_source(name, checkpoint, overrides, proposals_only)
    elif match := _FUNCTION.fullmatch(source):
        _require_torch(source)
        from rpnkit.frameworks.loading.user_code import call_for_model

        model = call_for_model(match["home"], match["name"])
        if checkpoint := weights.read(dict(model.named_parameters())):
            checkpoint.load_into(model)
        loaded = _from_object(model, overrides, proposals_only)
    else:
        problem = f"{source} is a folder" if Path(source).is_dir() else f"There is no file {source}"
        raise InputError(f"{problem}. {_FORMS}")
    return _with_checkpoint(loaded, checkpoint)


def _from_object(model: Any, overrides: Mapping[str, Any], proposals_only: bool) -> Source:
    if isinstance(model, ProposalSpec):
        return Source.of_postprocessor(model.replace(**overrides) if overrides else model)
    if isinstance(model, Source) and not overrides and not (proposals_only and model.detector):
        return model
    _require_torch(type(model).__name__)
    from torch import nn

    from rpnkit.frameworks.own_network import detector_source, network_source
    from rpnkit.reference import Detector

    model = model.exportable if isinstance(model, Source) else model
    if isinstance(model, ProposalSpec):
        return _from_object(model, overrides, proposals_only)
    if not isinstance(model, nn.Module):
        raise InputError(f"A {type(model).__name__} is not a model. Give a ProposalSpec or a torch.nn.Module.")
    loaded = detector_source(model, proposals_only) if isinstance(model, Detector) else network_source(model)
    if loaded is None:
        return adapter_of(model).as_source(model, overrides, proposals_only)
    if overrides:
        raise InputError(
            f"--set {next(iter(overrides))} does not apply to your own network. Change the spec that its Proposals "
            "is given, or its `preprocess`."
        )
    return loaded


def _from_file(path: str, weights: _Weights, overrides: Mapping[str, Any], proposals_only: bool) -> Source:
    suffix = Path(path).suffix.lower()
    if suffix in _CHECKPOINT_SUFFIXES:
        raise InputError(f"{path} is a checkpoint, which holds no architecture. Give it with --weights. {_FORMS}")
    if suffix in (".onnx", ".plan"):
        raise InputError(f"{path} is an exported model, not a SOURCE. {_FORMS}")
    if weights.path is None and not weights.random:
        return Source.of_postprocessor(ProposalSpec.from_file(path, overrides))
    overrides = dict(overrides)
    asked = overrides.pop("dialect", None)
    if suffix == ".py":
        config, dialect = None, asked or python_dialect(path)
    else:
        config = load_yaml(path)
        dialect = None if "dialect" in config else asked or recognise(config)
    adapter = next((adapter for adapter in ADAPTERS if dialect and adapter.dialect == dialect), None)
    if adapter is None:
        raise InputError(
            f"Weights cannot be loaded: {path} is {f'a config of {dialect}' if dialect else 'a spec'}, from which "
            f"rpnkit builds no networks. Leave them out to get the post-processor. {OWN_NETWORK_ROUTE}"
        )
    if adapter.requires and find_spec(adapter.requires) is None:
        function = f" If the file is no config but builds a model, name the function: {path}:function."
        raise RequirementError(
            f"Building the model of {path} needs {adapter.requires}, which is not installed. Install rpnkit in the "
            f"environment that trained it, or leave the weights out to get the post-processor."
            + ("" if config else function)
        )
    _require_torch(path)
    checkpoint = weights.read()
    loaded = adapter.load().config_source(path, config, checkpoint, overrides, proposals_only)
    return _with_checkpoint(loaded, checkpoint)


def _require_torch(source: str) -> None:
    for module in ("torch", "torchvision"):
        require(module, "export", f"The source {source}")


def _with_checkpoint(source: Source, checkpoint: Checkpoint | None) -> Source:
    """`source` with the name and hash of its weights' file, and which of its sets of weights was taken."""
    if checkpoint is None:
        return source
    name = Path(checkpoint.path).name
    source = source.describe(checkpoint={"name": name, "sha256": checkpoint.sha256, "key": checkpoint.key})
    if not checkpoint.other_keys:
        return source
    others = " or ".join(f"--weights-key {key}" for key in checkpoint.other_keys)
    note = f"Took the weights under {checkpoint.key!r} in {name}. For another set, give {others}."
    if checkpoint.has_swapped_average:
        note += " As mmengine saves them, state_dict is the moving average, and ema_state_dict the raw weights."
    return replace(source, notes=(*source.notes, note))

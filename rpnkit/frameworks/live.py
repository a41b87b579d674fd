"""What every adapter does with a live model: view it without changing it, and refuse what it would not reproduce."""

from collections import OrderedDict
from collections.abc import Sequence
from types import MethodType
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from rpnkit.errors import InputError
from rpnkit.spec.dialects import SCALE_LIMIT

ModuleT = TypeVar("ModuleT", bound=nn.Module)

PROPOSALS_ROUTE = "--proposals-only exports the model up to its proposals."
_WEIGHT_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set")


def view_of(module: ModuleT) -> ModuleT:
    """A tree of new modules around the same weights. Its modes, settings, caches and hooks are its own."""
    views: dict[nn.Module, Any] = {}
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            refuse(f"{name or 'the model'}, which is TorchScript", "Give the module that it was made from.")
        views[part] = part.__new__(type(part))

    def own(value: Any) -> Any:
        """Modules also reach each other through plain lists, as all of detectron2's backbones do."""
        if isinstance(value, nn.Module):
            return views.get(value, value)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, own(value.__self__))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, own(item)) for key, item in value.items())
        return type(value)(map(own, value)) if type(value) in (list, tuple, set) else value

    for part, view in views.items():
        # The weights' tables stay shared, so that moving either model to a device leaves the other whole.
        state = nn.Module.__getstate__(part)
        vars(view).update({name: value if name in _WEIGHT_TABLES else own(value) for name, value in state.items()})
        if isinstance(view, torch.fx.GraphModule):
            view.recompile()  # each has a class of its own, which holds its `forward`
    return views[module]


def refuse(part: str, remedy: str) -> NoReturn:
    raise InputError(f"rpnkit cannot reproduce {part}. {remedy}")


def require_stock(name: str, part: Any, stock: type, methods: Sequence[str], remedy: str = "") -> None:
    """Refuse unless `part` computes `methods` as the class `stock` does. Our stages replace them, hooks and all."""
    remedy = f"It needs {stock.__name__} as the framework defines it. {remedy}".strip()
    if not isinstance(part, stock):
        refuse(f"{name}, which is {'absent' if part is None else type(part).__name__}", remedy)
    for method in methods:
        own = getattr(type(part), method)
        if method in vars(part) or not (own is getattr(stock, method) or own.__module__.startswith("rpnkit.")):
            refuse(f"{name} ({type(part).__name__}), which overrides {method}", remedy)
    if "forward" in methods and isinstance(part, nn.Module) and (part._forward_hooks or part._forward_pre_hooks):
        refuse(f"the forward hook on {name}", "Remove the hook first.")


def require_scale_limit(name: str, limit: float) -> None:
    if abs(limit - SCALE_LIMIT) > 1e-6:
        refuse(f"{name} = {limit:g}", "Only the framework's default, log(1000 / 16), is supported.")


def square_side(name: str, size: Sequence[int]) -> int:
    if size[0] != size[1]:
        refuse(f"the {size[0]}x{size[1]} output of {name}", f"Pooled features must be square. {PROPOSALS_ROUTE}")
    return size[0]


def require_rgb(mean: Sequence[float]) -> None:
    if len(mean) != 3:
        refuse(f"a model whose pixel mean has {len(mean)} channel(s)", "It must take three-channel photos.")

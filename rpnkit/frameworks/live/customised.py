"""Finding where a model departs from its framework's code in a step that our stages replace.

A hook or a patched function is refused. An overridden method is accepted if, in eval mode, it does the very tensor
operations of the framework's own. Equal boxes would not be enough: a filter may drop nothing from a made-up image.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rpnkit.frameworks.live.borrowing import borrowed
from rpnkit.frameworks.live.original import Original, framework_class, only_size
from rpnkit.frameworks.live.recording import Recording
from rpnkit.frameworks.live.refusals import describe_error, refuse
from rpnkit.runtime.preprocessing import padded_size

_UNDO_PATCH = "Undo the patch. rpnkit's own stages take that function's place, so an export would ignore it."
# These tell of a tensor, or copy it. Any change that they make to its values shows in every result.
_BOOKKEEPING = {
    *("__get__", "__len__", "dim", "size", "numel", "is_floating_point"),
    *("clone", "contiguous", "cpu", "detach", "float", "to"),
}


@dataclass(frozen=True)
class Part:
    """A part of a model whose `methods` our stages replace with what the class `stock` does."""

    path: str  # from the model, which is ""
    stock: type
    methods: Sequence[str]
    remedy: str = ""

    def of(self, model: nn.Module) -> Any:
        return attrgetter(self.path)(model) if self.path else model

    def refuse(self, model: nn.Module, fault: str) -> None:
        remedy = f"It needs {self.stock.__name__} as the framework defines it. {self.remedy}".strip()
        refuse(f"{self.path or 'the model'} ({framework_class(self.of(model)).__name__}), which {fault}", remedy)


Override = tuple[Part, str]  # and the method's name


def find_overrides(model: nn.Module, parts: Iterable[Part]) -> list[Override]:
    """The methods that a subclass or the instance replaces. Any other change to `parts` is refused."""
    overrides = []
    for part in parts:
        found, name = part.of(model), part.path or "the model"
        if not issubclass(type(found), part.stock):
            kind = "absent" if found is None else type(found).__name__
            refuse(f"{name}, which is {kind}", f"It needs a {part.stock.__name__}. {part.remedy}".strip())
        if "forward" in part.methods and (found._forward_hooks or found._forward_pre_hooks):
            refuse(f"the forward hook on {name}", "Remove the hook first.")
        framework = _package(part.stock.__module__)
        for method in part.methods:
            if not _is_from(framework, getattr(part.stock, method)):
                refuse(f"{part.stock.__name__}.{method}, which has been patched on the class", _UNDO_PATCH)
            if is_overridden(found, part.stock, method):
                # The framework's own subclasses are other architectures.
                if not isinstance(found, nn.Module) or _is_from(framework, getattr(found, method)):
                    part.refuse(model, f"overrides {method}")
                overrides.append((part, method))
    return overrides


def is_overridden(part: Any, stock: type, method: str) -> bool:
    return method in vars(part) or getattr(framework_class(part), method) is not getattr(stock, method)


def require_unpatched(functions: Mapping[str, Sequence[str]], written_by: str | None = None) -> None:
    """`functions` lists, by module, the names through which the replaced steps call their framework's code.

    `written_by` is the package that they come from, if that is not their module's.
    """
    for module, names in functions.items():
        home = import_module(module)
        for name in names:
            if not _is_from(written_by or _package(module), attrgetter(name)(home)):
                refuse(f"{module}.{name}, which has been patched", _UNDO_PATCH)


def _is_from(framework: str, function: Any) -> bool:
    """By where its code was written, since `functools.wraps` copies a function's `__module__` and name."""
    home = _package(getattr(function, "__globals__", {}).get("__name__", ""))
    if home not in (framework, "torchvision", "torch"):
        return False
    return not hasattr(function, "__wrapped__") or _is_from(framework, function.__wrapped__)


def _package(module: str) -> str:
    return module.partition(".")[0]


def require_same_inference(original: Original, overrides: Sequence[Override]) -> None:
    """Refuse the first of `overrides` without which the model's call does other work, or gives other results."""
    if not overrides:
        return
    try:
        _observe(original, overrides)  # fills whatever the networks cache outside the model
        expected = _observe(original, overrides)
        for count, (part, method) in enumerate(overrides, 1):
            if fault := _difference(expected, _observe(original, overrides[count:])):
                part.refuse(original.model, f"overrides {method} and so {fault}")
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError) as error:
        part, method = overrides[0]
        part.refuse(original.model, f"overrides {method} and cannot be run as usual ({describe_error(error)})")


class OperationLog(TorchFunctionMode):
    """Counts the tensor operations inside a `with` block, by name and plain arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[tuple[str, str]] = Counter()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", str(function)), kwargs or {}
        if name not in _BOOKKEEPING:
            plain = [value for value in (*args, *kwargs.values()) if isinstance(value, int | float | str | slice)]
            self.counts[name, repr(plain)] += 1
        return function(*args, **kwargs)


_Observed = tuple[Recording, Counter[tuple[str, str]]]


def _observe(original: Original, undone: Sequence[Override]) -> _Observed:
    """One call, with the framework's own methods in place of `undone`."""
    with borrowed(original.model):
        for part, method in undone:
            owner = part.of(original.model)
            vars(owner)[method] = inspect.getattr_static(part.stock, method).__get__(owner)
        with OperationLog() as log:
            recording = original.record(2, *small_size(original))
    return recording, log.counts


def _difference(expected: _Observed, actual: _Observed) -> str | None:
    (stock, stock_counts), (own, own_counts) = expected, actual
    if added := own_counts - stock_counts:
        return f"does more in eval mode (it calls {next(iter(added))[0]})"
    if dropped := stock_counts - own_counts:
        return f"does less in eval mode (it leaves out {next(iter(dropped))[0]})"
    try:
        torch.testing.assert_close([own.tensors, own.returned], [stock.tensors, stock.returned], equal_nan=True)
    except AssertionError:
        return "gives other results"
    return None


def small_size(original: Original) -> tuple[int, int]:
    """A padded size at which a call costs little."""
    recipe = original.spec.preprocess
    assert recipe is not None
    return only_size(recipe) or padded_size(recipe, (128, 192))

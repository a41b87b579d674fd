"""Using the user's own model for a moment, and giving it back as it was."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_one_borrower = threading.RLock()


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Undo what the block does to the modules of `model`: their classes, modes, hooks, settings and caches."""
    with _one_borrower:
        modules = [(module, type(module), dict(vars(module))) for module in model.modules()]
        held = [value for _, _, state in modules for value in state.values() if isinstance(value, dict | list)]
        contents = [dict(value) if isinstance(value, dict) else list(value) for value in held]
        trained = [(weight, weight.requires_grad) for weight in model.parameters()]  # a `train` of its own may freeze
        try:
            yield
        finally:
            for module, kind, state in modules:
                module.__class__ = kind
                _restore(vars(module), state)
            for container, content in zip(held, contents, strict=True):
                _restore(container, content)
            for weight, requires_grad in trained:
                if weight.requires_grad != requires_grad:
                    weight.requires_grad = requires_grad


def _restore(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
        return
    for key in container.keys() - content.keys():
        del container[key]
    for key, value in content.items():
        if key not in container or container[key] is not value:
            container[key] = value


def use_float32(model: nn.Module, device: str | None = None) -> None:
    """Give a borrowed `model`, and its views, plain float32 weights. Its own tensors are set aside, not changed."""
    converted: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for module in model.modules():
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for name, tensor in table.items():
                if tensor is None:
                    continue
                if tensor not in converted:
                    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                    plain = tensor.detach().to(device or tensor.device, dtype).contiguous()
                    converted[tensor] = nn.Parameter(plain, False) if isinstance(tensor, nn.Parameter) else plain
                table[name] = converted[tensor]


def after_call(module: nn.Module, observe: Callable[[Any], Any]) -> None:
    """Show the output of a borrowed `module` to `observe`. Unless that returns None, it gives the new output."""
    module.register_forward_hook(lambda _module, _inputs, output: observe(output))

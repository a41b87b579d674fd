"""The class of an accelerated model: the user's own, with an adapter's inference in front of it."""

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

import torch
from torch import nn

from rpnkit.frameworks.live.borrowing import borrowed, use_float32
from rpnkit.frameworks.live.customised import Override, small_size
from rpnkit.frameworks.live.frameworkless import record_steps
from rpnkit.frameworks.live.original import framework_class
from rpnkit.frameworks.live.recording import Recording
from rpnkit.frameworks.live.refusals import describe_error, refuse
from rpnkit.frameworks.source import Source

_REMEDY = (
    "Look for a patched function of the framework, or a hook that reaches the model through a global variable, "
    "and remove it."
)


class Accelerated(nn.Module):
    framework_class: ClassVar[type]
    accepted_overrides: Sequence[Override]  # those that were shown to leave inference as it is

    def require_no_new(self, overrides: Sequence[Override]) -> None:
        for part, method in overrides:
            if (part, method) not in self.accepted_overrides:
                refuse(f"{part.path or 'the model'}.{method}, which was replaced later", "Call accelerate again.")

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle finds a class by its name, and this one is made when it is needed."""
        return _blank, type(self).__bases__, self.__getstate__()


@cache
def _subclass(inference: type[Accelerated], base: type) -> Any:
    return type(f"Accelerated{base.__name__}", (inference, base), {"framework_class": base, "__module__": __name__})


def _blank(inference: type, base: type) -> Any:
    return object.__new__(_subclass(inference, base))


def put_in_front(inference: type, view: nn.Module) -> None:
    """`inference` is a subclass of `Accelerated`."""
    view.__class__ = _subclass(inference, framework_class(view))


def require_same_tensors(source: Source) -> None:
    """Refuse unless a view's networks between our stages give what the model's own call does, on made-up photos."""
    detector, original = source.detector, source.original
    assert detector is not None and original is not None
    expected, actual = original.record(2, *small_size(original)), Recording(source.spec)
    with borrowed(original.model), borrowed(detector), torch.no_grad():
        use_float32(detector)
        try:
            with torch.autocast(original.device.type, enabled=False):
                record_steps(detector, expected.inputs, actual)
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            refuse(f"the model's own call: a copy of its modules fails with {describe_error(error)}", _REMEDY)
    if difference := expected.first_difference(actual.tensors):
        refuse(f"the model's own call: on a made-up photo, {difference}", _REMEDY)

"""A second model around the weights of a live one."""

from collections import OrderedDict
from functools import partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from rpnkit.frameworks.live.refusals import refuse

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_WEIGHT_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set")
_DICTS, _SEQUENCES = (dict, OrderedDict), (list, tuple, set)


def view_of(module: ModuleT) -> ModuleT:
    """A tree of new modules around the same weights. Its modes, settings, caches and hooks are its own."""
    states = {}
    for name, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            refuse(f"{name or 'the model'}, which is TorchScript", "Give the module that it was made from.")
        states[part] = nn.Module.__getstate__(part)

    copier = _Copier(states)
    for part, state in states.items():
        view = copier.copy(part)
        # The weights' tables stay shared, so that moving either model to a device leaves the other whole.
        vars(view).update({key: value if key in _WEIGHT_TABLES else copier.copy(value) for key, value in state.items()})
        if isinstance(view, torch.fx.GraphModule):
            view.recompile()  # each has a class of its own, which holds its `forward`
    return copier.copy(module)


class _Copier:
    """Points whatever refers to the modules, or to a container that they hold, at the copy.

    Modules reach each other through plain lists, as all of detectron2's backbones do, and hooks reach the module
    that they write to through closures.
    """

    def __init__(self, states: dict[nn.Module, dict[str, Any]]) -> None:
        self.copies: dict[int, Any] = {id(part): part.__new__(type(part)) for part in states}
        self.held: set[int] = set()
        for state in states.values():
            for value in state.values():
                self._note_containers(value)

    def _note_containers(self, value: Any) -> None:
        if type(value) in (*_DICTS, *_SEQUENCES) and id(value) not in self.held:
            self.held.add(id(value))
            for item in value.values() if isinstance(value, dict) else value:
                self._note_containers(item)

    def copy(self, value: Any) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if type(value) is partial:
            keywords = {name: self.copy(item) for name, item in value.keywords.items()}
            return partial(self.copy(value.func), *map(self.copy, value.args), **keywords)
        if isinstance(value, FunctionType):
            self.copies[id(value)] = value  # for a function that refers to itself
            self.copies[id(value)] = self._copy_function(value)
        elif id(value) not in self.held:
            return value
        elif isinstance(value, dict):
            copied = self.copies[id(value)] = type(value)()
            copied.update((key, self.copy(item)) for key, item in value.items())
        else:
            self.copies[id(value)] = type(value)(map(self.copy, value))
        return self.copies[id(value)]

    def _copy_function(self, function: FunctionType) -> FunctionType:
        cells, defaults = function.__closure__ or (), function.__defaults__ or ()
        new_cells, new_defaults = tuple(map(self._copy_cell, cells)), tuple(map(self.copy, defaults))
        if all(new is old for new, old in zip(new_cells + new_defaults, cells + defaults, strict=True)):
            return function
        copied = FunctionType(function.__code__, function.__globals__, None, new_defaults, new_cells)
        copied.__kwdefaults__ = function.__kwdefaults__
        update_wrapper(copied, function)
        return copied

    def _copy_cell(self, cell: CellType) -> CellType:
        try:
            content = cell.cell_contents
        except ValueError:  # the variable has no value yet
            return cell
        copied = self.copy(content)
        return cell if copied is content else CellType(copied)

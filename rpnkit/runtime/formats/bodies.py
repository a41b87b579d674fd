"""Choosing which body of each stage an exported file calls.

A stage is a function, tuned for a CPU. Its other bodies are functions of the same name with a suffix:
    _gpu     for every GPU backend
    _native  for a GPU backend that may use the NonMaxSuppression operator
    _plain   for TensorRT's standard layers, with no shape that depends on the data
    _cuda    for ONNX Runtime's CUDA provider
A pooling may also have a body such as _rows_25, which is its _plain one for a block of that many rows.
"""

import json
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.runtime.formats import cuda_fixes, onnx_file
from rpnkit.spec import DOMAIN, METADATA_KEY
from rpnkit.spec.model import Target

_SUFFIXES = ("_gpu", "_native", "_plain", "_cuda")
_FOR_TARGET: dict[Target, tuple[str, ...]] = {"cpu": (), "cuda": ("_cuda", "_native", "_gpu")}


def serialize_for(path: StrPath, target: Target) -> bytes:
    """The file at `path`, of any format and target, as it is to run on `target`."""
    return retargeted(onnx_file.read_proto(path), target, path).SerializeToString()


def retargeted(proto: onnx.ModelProto, target: Target, path: StrPath) -> onnx.ModelProto:
    """`proto`, which was read from `path`, if it is for `target`. Otherwise a copy that is, and says so."""
    spec = onnx_file.spec_of(proto, path)
    if spec.target == target:
        return proto
    model = onnx_file.editable(proto, path)
    select_bodies(model, target)
    model.metadata_props[METADATA_KEY] = json.dumps(spec.replace(target=target).to_dict())
    return ir.to_proto(model)


def select_bodies(model: ir.Model, target: Target) -> None:
    """Make `model` call the bodies for `target`, whichever it called before. Its metadata is left alone.

    A model of format 1 has no RoIAlign for CUDA. It keeps the CPU's, and is still made right there.
    """
    select_variants(model, _FOR_TARGET[target])
    if target != "cuda":
        return
    calls = stage_calls(model)
    if not calls and cuda_fixes.needs_fixes(model.graph):
        raise InputError(
            "This model was flattened with the bodies for a CPU, so it has none for CUDA. "
            "Export it again with `rpnkit export --inline --target cuda`, or without --inline."
        )
    for node in calls:
        _fix_for_cuda(model, node)


def select_variants(model: ir.Model, preferred: Sequence[str]) -> None:
    """Make each stage call the first body that it has among the suffixes `preferred`, or else its CPU's."""
    for node in stage_calls(model):
        stage = stage_name(node.op_type)
        available = [stage + suffix for suffix in preferred if (DOMAIN, stage + suffix, "") in model.functions]
        node.op_type = available[0] if available else stage


def stage_calls(model: ir.Model) -> list[ir.Node]:
    """The nodes that call a stage. A flattened model has none."""
    return [
        node for node in model.graph.all_nodes() if node.domain == DOMAIN and node.op_identifier() in model.functions
    ]


def stage_name(function_name: str) -> str:
    """The stage that a function is a body of."""
    for suffix in _SUFFIXES:
        if function_name.endswith(suffix):
            return function_name.removesuffix(suffix)
    return function_name


def _fix_for_cuda(model: ir.Model, call: ir.Node) -> None:
    """Fix a copy of the body, since the CPU or TensorRT may share it."""
    function = model.functions[call.op_identifier()]
    if cuda_fixes.needs_fixes(function.graph):
        fixed = function.clone()
        fixed.name = call.op_type = f"{stage_name(call.op_type)}_cuda"
        cuda_fixes.apply_fixes(fixed.graph)
        model.functions[fixed.identifier()] = fixed

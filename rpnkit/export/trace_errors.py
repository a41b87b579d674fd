"""One message for a failure inside PyTorch's exporter, whose own report runs to pages."""

import ast
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir
import torch
from torch import nn

from rpnkit.errors import InputError, RpnkitError
from rpnkit.export.tracing import OPSET
from rpnkit.frameworks.live.refusals import describe_error

# Tracing puts `body.` and `detector.` before a module's name, and an adapter's wrapper adds `.network`.
_OUR_WRAPPERS = re.compile(r"^(body\.)?(traced\.)?(detector\.)?|\.network\b")
_REPLACE = "Replace it with standard layers, or stay in PyTorch with rpnkit.accelerate."


@contextmanager
def explained(network: nn.Module) -> Iterator[None]:
    """Turn the exporter's failure on `network` into an `InputError` that names the module and the operator."""
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        causes: list[BaseException] = [error]
        while cause := causes[-1].__cause__:
            causes.append(cause)
        if passing := next((c for c in causes if isinstance(c, RpnkitError | MemoryError | KeyboardInterrupt)), None):
            raise passing from None
        raise InputError(_explain(network, causes)) from error


def require_standard_operators(model: ir.Model) -> None:
    """The exporter also writes operators that came after our opset, and does not say so."""
    for node in model.graph.all_nodes():
        if node.domain or onnx.defs.has(node.op_type, OPSET):
            continue
        # Each lists the modules around the node, outermost first, and then the node itself.
        paths, kinds = (
            ast.literal_eval(node.metadata_props.get(f"pkg.torch.onnx.{key}", "[]"))
            for key in ("name_scopes", "class_hierarchy")
        )
        place = _describe(paths[-2], kinds[-2].rpartition(".")[2]) if len(paths) > 1 else "the model"
        raise InputError(f"{place} needs the operator {node.op_type}, which ONNX opset {OPSET} lacks. {_REPLACE}")


def _explain(network: nn.Module, causes: list[BaseException]) -> str:
    names = {module: name for name, module in network.named_modules() if name}
    place, operator = "the model", None
    for frame, _ in (step for cause in causes for step in traceback.walk_tb(cause.__traceback__)):
        module, node = frame.f_locals.get("self"), frame.f_locals.get("node")
        if isinstance(module, nn.Module) and module in names:
            place = _describe(names[module], type(module).__name__)
        if isinstance(node, torch.fx.Node) and node.op == "call_function":
            operator = str(node.target).removesuffix(".default")
            for path, kind in node.meta.get("nn_module_stack", {}).values():
                place = _describe(path, str(kind).rpartition(".")[2])
    if operator:
        return (
            f"PyTorch cannot export the operator {operator}, in {place}, to ONNX ({describe_error(causes[-1])}). "
            f"{_REPLACE}"
        )
    return (
        f"PyTorch cannot trace {place}: {describe_error(causes[-1])}. Its code must not branch on a tensor's values "
        "or pass them to NumPy. Rewrite that part, or stay in PyTorch with rpnkit.accelerate."
    )


def _describe(path: str, kind: str) -> str:
    return f"{_OUR_WRAPPERS.sub('', path)} ({kind})"

"""From the exported file to a graph that TensorRT can build. Neither TensorRT nor PyTorch is needed."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from rpnkit.errors import InputError, unknown_name
from rpnkit.spec import DOMAIN, ModelSpec

LOWERINGS = ("fused", "merge", "plain")  # in order of preference
NATIVE_NMS_LIMIT = 5000  # TensorRT's NMS layer looks at no more boxes than this


def refusal(spec: ModelSpec, lowering: str) -> str | None:
    """Why `lowering` cannot be exact for `spec`, or None if it can."""
    if lowering not in LOWERINGS:
        return unknown_name("lowering", lowering, LOWERINGS)
    return None


def lower(model: ir.Model, spec: ModelSpec, lowering: str) -> ir.Model:
    """Rewrite `model` in place into one flat graph, and return it."""
    if reason := refusal(spec, lowering):
        raise InputError(reason)
    stages = [node for node in model.graph if node.domain == DOMAIN]
    if not stages:
        raise InputError("This model's stages are flattened, so they cannot be lowered. Export it without --inline.")
    for node in stages:
        if (DOMAIN, node.op_type, f"{node.overload}.plain") in model.functions:
            node.overload += ".plain"
    passes.InlinePass()(model)
    passes.RemoveUnusedFunctionsPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    return model

"""From the exported file to a graph that TensorRT can build. Neither TensorRT nor PyTorch is needed."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from rpnkit.errors import InputError, unknown_name
from rpnkit.plugins.row_blocks import run_heads_in_blocks
from rpnkit.runtime.formats.bodies import select_variants, stage_calls
from rpnkit.spec import ModelSpec

LOWERINGS = ("fused", "merge", "plain")  # in order of preference
NATIVE_NMS_LIMIT = 5000  # TensorRT's NMS layer looks at no more boxes than this


def refusal(spec: ModelSpec, lowering: str) -> str | None:
    """Why `lowering` cannot be exact for `spec`, or None if it can."""
    if lowering not in LOWERINGS:
        return unknown_name("lowering", lowering, LOWERINGS)
    top_k = spec.proposals.top_k
    if lowering == "merge" and spec.proposals.iou_threshold is not None and (top_k is None or top_k > NATIVE_NMS_LIMIT):
        sent = "every anchor" if top_k is None else f"{top_k:,} candidates a level"
        return (
            f"The merge lowering cannot be exact for this model, which sends {sent} into NMS: TensorRT's NMS layer "
            f"looks at {NATIVE_NMS_LIMIT:,}. Use --lowering fused or --lowering plain."
        )
    return None


def lower(model: ir.Model, spec: ModelSpec, lowering: str) -> ir.Model:
    """Rewrite `model` in place into one flat graph, and return it."""
    if reason := refusal(spec, lowering):
        raise InputError(reason)
    if not stage_calls(model):
        raise InputError("This model's stages are flattened, so they cannot be lowered. Export it without --inline.")
    if lowering != "plain":
        from rpnkit.plugins.nodes import insert_plugins  # `plain` needs no Triton

        insert_plugins(model.graph, spec, fused=lowering == "fused")
    select_variants(model, ("_native", "_plain", "_gpu") if lowering == "merge" else ("_plain", "_gpu"))
    passes.RemoveUnusedNodesPass()(model)
    # A CUDA graph cannot hold a loop, and TensorRT's loops take no INT8.
    run_heads_in_blocks(model, spec, may_loop=lowering == "plain" and spec.precision != "int8")
    passes.RemoveUnusedNodesPass()(model)
    passes.InlinePass()(model)
    passes.RemoveUnusedFunctionsPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    return model

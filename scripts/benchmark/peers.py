"""The other routes: torchvision's own ONNX export, and OpenVINO."""

import io
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from support.cases import Case
from support.models import session
from support.torchvision_rpn import TorchvisionProposals


def exported_by_torchvision(
    module: nn.Module, example: Sequence[Tensor], dynamic_rows: bool = False
) -> Callable[[Sequence[Tensor]], list[np.ndarray]]:
    """`module`, exported and then run in ONNX Runtime."""
    file = io.BytesIO()
    export_as_torchvision_does(module, example, file, dynamic_rows)
    return in_onnx_runtime(file.getvalue())


def export_as_torchvision_does(
    module: nn.Module, example: Sequence[Tensor], file: Path | io.BytesIO, dynamic_rows: bool = False
) -> None:
    """Through the only exporter that takes torchvision's detectors."""
    names = [f"input_{number}" for number in range(len(example))]
    axes = {name: [0] for name in names} if dynamic_rows else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module, tuple(example), file, dynamo=False, opset_version=17, input_names=names, dynamic_axes=axes
        )


def in_onnx_runtime(model: Path | bytes, threads: int = 1) -> Callable[[Sequence[Tensor]], list[np.ndarray]]:
    loaded = session(model, threads)
    used = [value.name for value in loaded.get_inputs()]  # the exporter drops an input that nothing reads
    return lambda inputs: loaded.run(None, {name: inputs[int(name.removeprefix("input_"))].numpy() for name in used})


def in_openvino(model: Any, threads: int = 1) -> Callable[[Sequence[Tensor]], Sequence[np.ndarray]]:
    """An ONNX file or a model of OpenVINO's own, in float32."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    request = _openvino().Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer([t.numpy() for t in inputs], share_inputs=True, share_outputs=True).to_tuple()


def _openvino() -> Any:
    sys.modules["openvino.tools.ovc"] = None  # the converter, which is not needed, reports its import to its vendor
    import openvino

    return openvino


def openvino_proposals(case: Case) -> Callable[[Sequence[Tensor]], list[np.ndarray]]:
    """One GenerateProposals a level, with fixed shapes and torchvision's anchors as constants, then the merge."""
    openvino = _openvino()
    ops = openvino.opset13
    spec, peer = case.spec, TorchvisionProposals(case)
    anchors = peer.rpn.anchor_generator(peer.images, case.objectness)[0].split([t[0].numel() for t in case.objectness])
    inputs = [ops.parameter(list(t.shape), np.float32) for t in (*case.objectness, *case.deltas)]
    image_info = ops.constant(np.float32([[*size, 1] for size in case.image_sizes.tolist()]))
    outputs: list[Any] = []
    for level, logits in enumerate(case.objectness):
        grid = ops.constant(anchors[level].reshape(*logits.shape[2:], -1, 4).numpy())
        counts = spec.pre_nms_top_n, spec.output_size
        outputs += ops.generate_proposals(
            image_info, grid, inputs[spec.levels + level], inputs[level], peer.rpn.min_size, spec.nms_thresh, *counts
        ).outputs()
    infer = in_openvino(openvino.Model(outputs, inputs))

    def run(heads: Sequence[Tensor]) -> list[np.ndarray]:
        found = infer(heads)
        boxes, scores = (
            zip(
                *(np.split(rows, ends.cumsum()[:-1]) for rows, ends in zip(part, found[2::3], strict=True)), strict=True
            )
            for part in (found[0::3], found[1::3])
        )
        return [
            np.concatenate(image_boxes)[np.argsort(-np.concatenate(image_scores))[: spec.output_size]]
            for image_boxes, image_scores in zip(boxes, scores, strict=True)
        ]

    return run

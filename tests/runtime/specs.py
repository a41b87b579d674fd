"""Specs and a toy model, for tests that need no trained network."""

import json

import numpy as np
import onnx
import onnx_ir

from rpnkit.spec import METADATA_KEY, ModelSpec, standard_steps
from support.cases import small_spec

RECIPES = {
    "torchvision": {
        "resize": "float-bilinear",
        "pixel_scale": 1 / 255,
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    },
    "detectron2": {
        "resize": "pillow-bilinear",
        "channel_order": "BGR",
        "pixel_scale": 1,
        "mean": [103.53, 116.28, 123.675],
        "std": [57.375, 57.12, 58.395],
    },
    "mmdetection": {
        "resize": "opencv-bilinear",
        "pixel_scale": 1,
        "mean": [123.675, 116.28, 103.53],
        "std": [58.395, 57.12, 57.375],
    },
    "maskrcnn-benchmark": {
        "resize": "pillow-bilinear",
        "size_rule": "maskrcnn-benchmark",
        "channel_order": "BGR",
        "pixel_scale": 1,
        "mean": [102.9801, 115.9465, 122.7717],
        "std": [1],
    },
}


def detector_spec(dialect="torchvision", **recipe):
    pooling = {
        "dialect": dialect,
        "features": [0, 1, 2],
        "strides": [8, 16, 32],
        "output_size": 7,
        "sampling_ratio": 2,
        "aligned": False,
    }
    return ModelSpec.from_dict(
        {
            "kind": "detector",
            "proposals": small_spec(dialect).to_dict(),
            "preprocess": RECIPES[dialect] | {"min_size": 96, "max_size": 160} | recipe,
            "box_pooling": pooling,
            "mask_pooling": pooling,
            "detections": {"dialect": dialect, "num_classes": 3},
        }
    )


def keypoint_spec(dialect="torchvision"):
    spec = detector_spec(dialect)
    pooling, detections = spec.box_pooling, spec.detections.replace(max_detections=1)
    steps = standard_steps(spec.proposals, pooling, detections, pooling, keypoint_pooling=pooling)
    return ModelSpec(steps=steps, preprocess=spec.preprocess)


def _add_keypoints(graph):
    """Two, whose peaks are at (x, y) = (1, 2) and (6, 5) of 8x8 cells."""
    maps = np.zeros((2, 8, 8), np.float32)
    maps[[0, 1], [2, 5], [1, 6]] = 9
    graph.initializer.append(onnx.numpy_helper.from_array(maps, "maps"))
    graph.node.append(onnx.parser.parse_node("cells = Unsqueeze(cell, one)"))
    graph.node.append(onnx.parser.parse_node("keypoints = Mul(cells, maps)"))
    graph.output.append(onnx.helper.make_tensor_value_info("keypoints", onnx.TensorProto.FLOAT, ["N", 1, 2, 8, 8]))


def toy_detector(path, spec=None):
    """A detector that costs nothing. It finds one box, whose score is the brightness, unless the photo is dark."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        toy (float[N, 3, H, W] images, int32[N, 2] image_sizes)
            => (float[N, 1, 4] boxes, float[N, 1] scores, int32[N, 1] labels, int32[N] counts, float[N, 1, 8, 8] masks)
            <int64[3] pixels = {1, 2, 3}, int64[1] one = {1}, int64[2] two = {2, 3}, int64[1, 4] order = {1, 0, 1, 0},
             float[4] corners = {0.25, 0.25, 0.75, 0.75}, float dark = {0.3}, int32 label = {2},
             int64[4] grid = {1, 1, 8, 8}>
        {
            mean = ReduceMean <keepdims = 0> (images, pixels)
            brightness = Sigmoid(mean)
            scores = Unsqueeze(brightness, one)
            sizes = Cast <to = 1> (image_sizes)
            far = Gather <axis = 1> (sizes, order)
            boxes = Mul(far, corners)
            found = Greater(brightness, dark)
            counts = Cast <to = 6> (found)
            column = Unsqueeze(counts, one)
            labels = Mul(column, label)
            cell = Unsqueeze(scores, two)
            masks = Expand(cell, grid)
        }
    """)
    spec = spec or detector_spec()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = spec.preprocess.channels if spec.preprocess else 3
    if "keypoints" in spec.output_names:
        _add_keypoints(model.graph)
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(spec.to_dict())})
    onnx.save(model, path)
    return path


def end_to_end_toy(path, spec=None):
    """`toy_detector`, taking photos."""
    from rpnkit.export.end_to_end import take_photos  # here, since it brings torch

    spec = spec or detector_spec()
    spec = spec.replace(end_to_end=True, detections=spec.detections.to_dict() | {"max_detections": 1})
    model = onnx_ir.load(toy_detector(path, spec))
    take_photos(model, spec)
    onnx_ir.save(model, path)
    onnx.checker.check_model(path, full_check=True)
    return path

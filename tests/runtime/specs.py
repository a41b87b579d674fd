"""Model specs for tests that need no network."""

from rpnkit.spec import ModelSpec
from tests.cases import small_spec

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

"""A config's test pipeline and a model's data preprocessor, read into the recipe for photos."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmcv import transforms as basic
from mmdet.datasets import transforms
from mmdet.registry import TRANSFORMS
from mmengine.registry import DefaultScope
from torch import nn

from rpnkit.errors import InputError
from rpnkit.frameworks.live.refusals import describe_error, refuse, shortest_decimals
from rpnkit.spec import PreprocessSpec
from rpnkit.spec.limits import MAX_SIDE

DEFAULT_SCALE = (1333, 800)
USUAL_PIPELINE = (
    {"type": "LoadImageFromFile"},
    {"type": "Resize", "scale": DEFAULT_SCALE, "keep_ratio": True},
    {"type": "PackDetInputs"},
)

_LOADERS = (basic.LoadImageFromFile, transforms.LoadImageFromNDArray)
_RESIZES = (basic.Resize, transforms.Resize)
_PADS = (basic.Pad, transforms.Pad)
_FOR_ANNOTATIONS = (transforms.LoadAnnotations, transforms.FilterAnnotations, transforms.LoadPanopticAnnotations)
_AUGMENTATIONS = ("TestTimeAug", "MultiScaleFlipAug")
_RESIZE_BACKENDS = {"cv2": "opencv-bilinear", "pillow": "pillow-bilinear"}
_FORM = "The test pipeline must load the photo, Resize it, perhaps Pad it, and end with PackDetInputs."


class Pipeline:
    """mmdetection's own transforms for one photo. The loader is kept only for its settings."""

    def __init__(self, configs: Sequence[Mapping[str, Any]], scale: Any = None) -> None:
        """`scale` takes the place of the Resize's own."""
        built = [step for step in map(_build, configs) if step is not None]
        layout = (_LOADERS, _RESIZES, *([_PADS] if len(built) > 3 else []), (transforms.PackDetInputs,))
        if len(built) != len(layout) or any(type(step) not in kinds for step, kinds in zip(built, layout, strict=True)):
            refuse(f"the test pipeline {', '.join(type(step).__name__ for step in built)}", _FORM)
        self.load, self.resize, *self.pads, self.pack = built
        if scale is not None:
            if not (isinstance(scale, list | tuple) and len(scale) == 2 and all(type(side) is int for side in scale)):
                raise InputError(
                    f"scale is {scale!r:.60}, but must be two whole numbers, as in --set scale=[1333,800]."
                )
            self.resize.scale = tuple(scale)

    def recipe(self, preprocessor: Any, backbone: nn.Module) -> PreprocessSpec:
        normalises, is_rgb = preprocessor._enable_normalize, preprocessor._channel_conversion
        colour_type = self.load.color_type
        channels = _channels(colour_type, backbone)
        return PreprocessSpec.from_dict(
            {
                "upright": colour_type in ("color", "grayscale"),
                **self._resizing(),
                "canvas": self._canvas(is_rgb, channels),
                "channels": channels,
                "channel_order": "RGB" if is_rgb else "BGR",
                "pixel_scale": 1.0,
                "raw_values": colour_type == "unchanged",
                "mean": shortest_decimals(preprocessor.mean) if normalises else [0.0],
                "std": shortest_decimals(preprocessor.std) if normalises else [1.0],
                "size_divisible": preprocessor.pad_size_divisor,
                "pad_value": preprocessor.pad_value,
            }
        )

    def _resizing(self) -> dict[str, Any]:
        resize = self.resize
        if resize.interpolation != "bilinear":
            refuse(f"Resize with {resize.interpolation} interpolation", "It must be bilinear.")
        method = "float-bilinear" if self.load.to_float32 else _RESIZE_BACKENDS[resize.backend or "cv2"]
        fields = {"resize": method, "size_rule": "mmdetection"}
        if not resize.scale:
            if tuple(resize.scale_factor) != (1, 1):
                refuse("Resize by a scale_factor", "Give it a size instead, as in --set scale=[1333,800].")
            return fields | {"min_size": 0, "max_size": MAX_SIDE}
        width, height = resize.scale
        sizes = {"min_size": min(width, height), "max_size": max(width, height)}
        return fields | sizes | ({} if resize.keep_ratio else {"fixed_size": (height, width)})

    def _canvas(self, is_rgb: bool, channels: int) -> dict[str, Any] | None:
        if not self.pads:
            return None
        pad = self.pads[0]
        if pad.pad_to_square or pad.padding_mode != "constant":
            refuse(
                "a Pad to a square, or with copied pixels", "It must add one colour, up to a size or a size_divisor."
            )
        colour = pad.pad_val.get("img", 0)
        if isinstance(colour, float):  # mmcv repeats only an int, and OpenCV gives a lone value to the first channel
            colour = [colour] + [0] * (channels - 1)
        colour = list(colour) if isinstance(colour, list | tuple) else [colour]
        width, height = pad.size or (1, 1)
        return {"size": (height, width), "divisor": pad.size_divisor or 1, "colour": colour[::-1] if is_rgb else colour}


def dataset_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The test set's section, or else the validation set's, from inside any that repeat or join sets."""
    loader = config.get("test_dataloader") or config.get("val_dataloader") or {}
    if isinstance(loader, list | tuple):  # several test sets
        loader = loader[0]
    dataset = loader.get("dataset") or {"pipeline": config.get("test_pipeline")}
    while "pipeline" not in dataset and (
        inner := dataset.get("dataset") or next(iter(dataset.get("datasets", ())), None)
    ):
        dataset = inner
    return dataset


def _build(config: Mapping[str, Any]) -> Any:
    """The transform, or None for one that leaves the photo alone."""
    name = getattr(config.get("type"), "__name__", str(config.get("type"))).rpartition(".")[2]
    if name in _AUGMENTATIONS:
        refuse(f"the test-time augmentation of the test pipeline ({name})", "Put a plain Resize in its place.")
    try:
        with DefaultScope.overwrite_default_scope("mmdet"):
            step = TRANSFORMS.build(dict(config))
    except Exception as error:  # a constructor may raise anything
        refuse(f"{name} in the test pipeline, which mmdetection cannot build ({describe_error(error)})", _FORM)
    switched_off = type(step) is transforms.RandomFlip and not step.prob
    return None if switched_off or type(step) in _FOR_ANNOTATIONS else step


def _channels(colour_type: str, backbone: nn.Module) -> int:
    if colour_type.startswith("color"):
        return 3
    first = next((module for module in backbone.modules() if isinstance(module, nn.Conv2d)), None)
    return first.in_channels if first and colour_type == "unchanged" else 1

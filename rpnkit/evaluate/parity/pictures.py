"""The backgrounds on which the report draws both sides' boxes."""

import io

import numpy as np
from PIL import Image, ImageOps

from rpnkit.evaluate.parity.findings import ImageParity, Picture
from rpnkit.evaluate.parity.matching import Array, Rows
from rpnkit.evaluate.parity.references import Case
from rpnkit.spec import ModelSpec

_LONGEST_SIDE = 720
_BOXES = 25  # of each side's best; more would hide the picture


def picture(spec: ModelSpec, case: Case, image: int, found: Rows | None, parity: ImageParity) -> Picture:
    photo, inputs = case.sample.photo, case.sample.inputs
    if photo is not None:
        (height, width), background = photo.shape[:2], Image.fromarray(photo)
    elif spec.kind == "postprocessor":
        height, width = inputs["image_sizes"][image].tolist()
        logits = [inputs[f"objectness_{level}"][image] for level in range(spec.proposals.levels)]
        background = _heat_map(logits, spec.proposals.strides, height, width)
    else:
        height, width = inputs["image_sizes"][image].tolist()
        background = _stretched(inputs["images"][image, :, :height, :width].mean(0))
    background.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    jpeg = io.BytesIO()
    background.save(jpeg, "JPEG", quality=80)
    return Picture(
        image=parity,
        caption="" if photo is not None else "objectness" if spec.kind == "postprocessor" else "input",
        jpeg=jpeg.getvalue(),
        width=width,
        height=height,
        expected=case.expected[image].boxes[:_BOXES].tolist(),
        found=found.boxes[:_BOXES].tolist() if found else (),
    )


def _heat_map(logits: list[Array], strides: tuple[int, ...], height: int, width: int) -> Image.Image:
    """Head outputs come with no photo, so this shows the mean over the levels of each place's best logit."""
    shrink = max(1.0, max(height, width) / _LONGEST_SIDE)
    size = (max(round(width / shrink), 1), max(round(height / shrink), 1))
    maps = []
    for level, stride in zip(logits, strides, strict=True):
        best = np.nan_to_num(level.astype(np.float32), nan=-20).clip(-20, 20).max(0)
        covered = (0, 0, min(width / stride, best.shape[1]), min(height / stride, best.shape[0]))
        maps.append(np.asarray(Image.fromarray(best).resize(size, Image.Resampling.BILINEAR, covered)))
    return _stretched(np.mean(maps, 0))


def _stretched(values: Array) -> Image.Image:
    values = np.nan_to_num(values, nan=0, posinf=0, neginf=0)
    grey = (values - values.min()) / (np.ptp(values) or 1)
    return ImageOps.colorize(Image.fromarray((255 * grey).astype(np.uint8)), "#0d1321", "#e8ecf4")

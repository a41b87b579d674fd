"""The backgrounds on which the report draws both sides' boxes."""

import io

import numpy as np
from PIL import Image, ImageOps

from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.cases import Example
from rpnkit.evaluate.parity.findings import DrawnBox, ImageParity, Picture
from rpnkit.evaluate.parity.matching import Rows
from rpnkit.runtime.pixels import as_rgb8
from rpnkit.spec import ModelSpec

_LONGEST_SIDE = 720
_BOXES = 12  # of each side's best; more would hide the picture


def picture(spec: ModelSpec, example: Example, found: Rows | None, parity: ImageParity) -> Picture:
    if (photo := example.sample.photo) is not None:
        (height, width), background, caption = photo.shape[:2], Image.fromarray(as_rgb8(spec.preprocess, photo)), ""
    else:
        inputs = {name: array[0] for name, array in example.inputs.items()}
        height, width = inputs["image_sizes"].tolist()
        if "images" in inputs:
            background, caption = _stretched(inputs["images"][:, :height, :width].mean(0)), "input"
        else:
            logits = [inputs[f"objectness_{level}"] for level in range(spec.proposals.levels)]
            background, caption = _heat_map(logits, spec.proposals.strides, height, width), "objectness"
    background.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    jpeg = io.BytesIO()
    background.save(jpeg, "JPEG", quality=80)
    return Picture(
        image=parity,
        caption=caption,
        jpeg=jpeg.getvalue(),
        width=width,
        height=height,
        expected=_best(example.answer.rows),
        found=_best(found) if found else (),
    )


def _best(rows: Rows) -> tuple[DrawnBox, ...]:
    best = rows[:_BOXES]
    return tuple(
        DrawnBox(box=box, score=score, label=label)
        for box, score, label in zip(best.boxes.tolist(), best.scores.tolist(), best.labels.tolist(), strict=True)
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

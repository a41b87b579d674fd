"""Pictures of detections."""

import colorsys
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rpnkit.files import StrPath, atomic_output
from rpnkit.runtime.detections import Detections
from rpnkit.runtime.pixels import Pixels, as_rgb8
from rpnkit.spec import ModelSpec

_CONFIDENT = 0.5
_FEWEST, _MOST = 5, 100  # so that a weak model still shows something, and a thousand proposals do not hide the photo


def draw_detections(spec: ModelSpec, photo: Pixels, detections: Detections) -> Pixels:
    """A copy of `photo` with the detections that score at least 0.5, but no fewer than the best 5 or more than 100."""
    count = min(max(int((detections.scores >= _CONFIDENT).sum()), _FEWEST), _MOST, len(detections))
    detections = detections.select(slice(count))  # so that only these are decoded
    shown = list(reversed(range(count)))  # the best go on top
    image = Image.fromarray(as_rgb8(spec.preprocess, photo))
    pen, line = ImageDraw.Draw(image), max(1, round(min(image.size) / 300))
    for index in shown if detections.has("masks") else ():
        crop, (top, left) = detections.cropped_mask(index)
        if crop.size:
            image.paste(_colour(detections.labels[index]), (left, top), Image.fromarray(crop * np.uint8(110)))
    font = _font(max(11, 7 * line))
    for index in shown:
        x1, y1, x2, y2 = detections.boxes[index].tolist()
        label = int(detections.labels[index])
        pen.rectangle((x1, y1, max(x1, x2), max(y1, y2)), outline=_colour(label), width=line)
        text, corner = _caption(spec, detections, index), (x1 + line, y1 + line)
        right, bottom = pen.textbbox(corner, text, font)[2:]
        pen.rectangle((x1, y1, right + line, bottom + line), fill=_colour(label))
        pen.text(corner, text, "black", font)
    for points in detections.keypoints if detections.keypoints is not None else ():
        for number, (x, y, _) in enumerate(points.tolist()):
            pen.ellipse((x - 2 * line, y - 2 * line, x + 2 * line, y + 2 * line), _colour(number), "black")
    return np.array(image)


def drawing_path(folder: StrPath, name: str) -> Path:
    """Where a photo's picture goes. Its own suffix is kept, so that `a.png` and `a.bmp` do not collide."""
    return Path(folder, name if name.lower().endswith((".jpg", ".jpeg")) else f"{name}.jpg")


def save_drawing(path: StrPath, pixels: Pixels) -> None:
    with atomic_output(path) as scratch:
        Image.fromarray(pixels).save(scratch, "JPEG", quality=90)


def _caption(spec: ModelSpec, detections: Detections, index: int) -> str:
    score = f"{detections.scores[index]:.2f}"
    if spec.detections is None:
        return score
    return f"{detections.names[index][:60] if detections.names else detections.labels[index]} {score}"


def _colour(label: int) -> tuple[int, ...]:
    hue = label * 0.618034 % 1  # the golden ratio keeps neighbouring labels far apart
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.65, 1.0))


@lru_cache(maxsize=16)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)

"""`preprocess` on video frames, beside the plain way to do it with OpenCV and Pillow."""

from collections.abc import Iterator

import cv2
import numpy as np
from PIL import Image

from rpnkit import runtime
from rpnkit.runtime.preprocessing import padded_size, resized_size
from rpnkit.spec import ModelSpec, PreprocessSpec, standard_steps
from scripts.benchmark.inputs import base_spec, photo
from scripts.benchmark.racing import Contender, Result, Track

_OURS, _EXACT, _INEXACT = "`preprocess`", "the plain way", "OpenCV's own coordinates"
_FRAMES = {"1080p": (1080, 1920), "4K": (2160, 3840)}
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_TOLERANCE = 2e-3  # a tenth of a grey level: OpenCV's own coordinates are not quite torch's


def frames(track: Track) -> Iterator[Result]:
    cv2.setNumThreads(1)
    for name, size in _FRAMES.items():
        for rule in ("float-bilinear", "pillow-bilinear"):
            recipe = PreprocessSpec(resize=rule, min_size=800, max_size=1333, pixel_scale=1 / 255, **_IMAGENET)
            yield from _race(track, f"{name}, {rule}", recipe, [photo(n, size) for n in range(4)])


def _race(track: Track, work: str, recipe: PreprocessSpec, photos: list[np.ndarray]) -> Iterator[Result]:
    spec = ModelSpec(steps=standard_steps(base_spec()), preprocess=recipe)

    def agreement(i: int, images: np.ndarray) -> float:
        return float(np.abs(images - _plain(recipe, photos[i])).max() <= _TOLERANCE)

    contenders = {
        _OURS: Contender(lambda i: runtime.preprocess(spec, [photos[i]])[0].inputs["images"], agreement),
        _EXACT: Contender(lambda i: _plain(recipe, photos[i]), lambda *_: 1.0),  # the standard that we are held to
    }
    if recipe.resize == "float-bilinear":
        contenders[_INEXACT] = Contender(lambda i: _plain(recipe, photos[i], exact=False), agreement)
    laps = track.race(work, contenders, len(photos))
    return (laps.result(_OURS, peer) for peer in contenders if peer != _OURS)


def _plain(recipe: PreprocessSpec, pixels: np.ndarray, exact: bool = True) -> np.ndarray:
    """Normalise each plane, and resize it into its place. `exact` keeps OpenCV to the coordinates that torch reads."""
    height, width = size = resized_size(recipe, pixels.shape[:2])
    image = np.empty((3, *padded_size(recipe, size)), np.float32)
    if recipe.resize == "pillow-bilinear":
        pixels = np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))
    planes = cv2.split(pixels)
    for target, plane, mean, std in zip(image[:, :height, :width], planes, recipe.mean, recipe.std, strict=True):
        scaling = (plane, recipe.pixel_scale / std, plane, 0, -mean / std)
        if plane.shape == size:
            cv2.addWeighted(*scaling, dst=target, dtype=cv2.CV_32F)
        else:
            _resize(cv2.addWeighted(*scaling, dtype=cv2.CV_32F), target, exact)
    image[:, height:] = 0
    image[:, :height, width:] = 0
    return image[None]


def _resize(plane: np.ndarray, target: np.ndarray, exact: bool) -> None:
    fy, fx = (1 / float(np.float32(old / new)) for old, new in zip(plane.shape, target.shape, strict=True))
    cv2.ipp.setUseIPP(not exact)  # Intel's routine is quicker, but works out its own coordinates
    cv2.resize(plane, (0, 0), target, fx, fy)
    cv2.ipp.setUseIPP(True)

"""Whole detectors, from a photo's pixels to its objects."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import rpnkit
from rpnkit import runtime
from rpnkit.export import to_onnx
from scripts.benchmark import peers, resnet50
from scripts.benchmark.answers import Found, OnePhoto, agreement_with, confident_objects_kept, in_pytorch, pasted
from scripts.benchmark.inputs import as_tensor, photo
from scripts.benchmark.memory import in_fresh_process, with_peak
from scripts.benchmark.proposals import ACCELERATE, EAGER, EXPORT, OPENVINO
from scripts.benchmark.racing import Contender, Laps, Result, Track
from support.cases import small_detector
from support.models import exported_detector

DETECT, INT8 = "`detect`", "`detect`, INT8"
MEMORY_HEADER = "| Route | Peak memory, MB |\n|---|---|"
_SMALL = (480, 640)
_CALIBRATING, _UNSEEN = range(0, 23, 2), range(1, 23, 2)  # of the test photos
_LEAST_KEPT = 0.9

Route = Callable[[np.ndarray], Found]


def faster(track: Track) -> Iterator[Result]:
    """INT8 has every layer, and promises no agreement. What it keeps of seeded weights' objects is only shown."""
    model, photos = resnet50.faster_rcnn(), [photo(1, resnet50.SIZE)]
    in_float = _detect(track.kept("faster.onnx", partial(to_onnx, model)))
    all_in_int8 = partial(to_onnx, model, precision="int8", calibration=[photo(0), photo(2)], min_agreement=0)
    in_int8 = _detect(track.kept("faster-int8.onnx", all_in_int8))
    others = _peers(track, "faster", model, photos)
    lossy = {INT8: _lossy(in_int8, model, photos, photos)}
    laps = _race(track, "Faster R-CNN ResNet-50", model, photos, {DETECT: in_float} | others, lossy)
    yield from (laps.result(DETECT, peer) for peer in others)
    yield laps.result(INT8, *others, required=0)


def two_threads(track: Track) -> Iterator[Result]:
    """torchvision eager, the slowest on one thread, is left out."""
    model, photos = resnet50.faster_rcnn(), [photo(1, resnet50.SIZE)]
    routes = {name: _ROUTES[name](path, 2) for name, path in _faster_files(track, model).items()}
    laps = _race(track, "Faster R-CNN ResNet-50, two threads", model, photos, routes)
    yield laps.result(DETECT, EXPORT, OPENVINO)


def memory(track: Track) -> Iterator[str]:
    """Of loading the file and running it on one photo, twice."""
    for name, path in _faster_files(track, resnet50.faster_rcnn()).items():
        yield f"| Faster R-CNN ResNet-50, {name} | {in_fresh_process(_peak_megabytes, name, path):,.0f} |"


def _faster_files(track: Track, model: nn.Module) -> dict[str, Path]:
    theirs = _torchvisions_export(track, "faster", model, photo(1, resnet50.SIZE))
    return {DETECT: track.kept("faster.onnx", partial(to_onnx, model)), EXPORT: theirs, OPENVINO: theirs}


def _peak_megabytes(name: str, path: Path) -> float:
    def load_and_run() -> None:
        route = _ROUTES[name](path, 1)
        for number in range(2):
            route(photo(number, resnet50.SIZE))

    return with_peak(load_and_run)[1]


def mask(track: Track) -> Iterator[Result]:
    model, photos = resnet50.mask_rcnn(), [photo(1, resnet50.SIZE)]
    ours, others = _detect(track.kept("mask.onnx", partial(to_onnx, model))), _peers(track, "mask", model, photos)
    yield _race(track, "Mask R-CNN ResNet-50", model, photos, {DETECT: ours} | others).result(DETECT, *others)


def small(track: Track) -> Iterator[Result]:
    photos = [photo(number, _SMALL) for number in range(4)]
    for name, build in (("Faster", small_detector().faster_rcnn), ("Mask", small_detector().mask_rcnn)):
        ours = {
            DETECT: _detect(exported_detector(masks=name == "Mask")),
            ACCELERATE: partial(in_pytorch, rpnkit.accelerate(build())),
        }
        others = _peers(track, f"small-{name}", build(), photos)
        laps = _race(track, f"Small {name} R-CNN", build(), photos, ours | others)
        yield laps.result(DETECT, *others)
        yield laps.result(ACCELERATE, EAGER)


def small_int8(track: Track) -> Iterator[Result]:
    """With the default agreement. Half of the photos calibrate it, and it is judged on the others."""
    model, photos = small_detector().mask_rcnn(), [photo(number, _SMALL) for number in _UNSEEN[:4]]
    export = partial(to_onnx, model, precision="int8", calibration=[photo(number) for number in _CALIBRATING])
    ours = _lossy(_detect(track.kept("small-int8.onnx", export)), model, photos, [photo(n) for n in _UNSEEN])
    others = _peers(track, "small-Mask", model, photos)
    laps = _race(track, "Small Mask R-CNN", model, photos, others, {INT8: ours})
    yield laps.result(INT8, *others, required=_LEAST_KEPT)


def _detect(path: Path, threads: int = 1) -> Route:
    model = runtime.load(path, threads=threads)
    return lambda pixels: pasted(model.detect([pixels])[0])


def _in_runtime(load: Callable[[Path, int], Any], path: Path, threads: int) -> Route:
    run = load(path, threads)
    return lambda pixels: run([as_tensor(pixels)])


_ROUTES: dict[str, Callable[[Path, int], Route]] = {
    DETECT: _detect,
    EXPORT: partial(_in_runtime, peers.in_onnx_runtime),
    OPENVINO: partial(_in_runtime, peers.in_openvino),
}


def _torchvisions_export(track: Track, name: str, model: nn.Module, pixels: np.ndarray) -> Path:
    export = partial(peers.export_as_torchvision_does, OnePhoto(model), [as_tensor(pixels)])
    return track.kept(f"{name}-torchvision.onnx", export)


def _peers(track: Track, name: str, model: nn.Module, photos: Sequence[np.ndarray]) -> dict[str, Route]:
    """The photos have one size, since torchvision's export returns wrong boxes at some that it was not traced at."""
    path = _torchvisions_export(track, name, model, photos[0])
    # OpenVINO cannot read the loop that pastes the masks.
    runtimes = [EXPORT] if model.roi_heads.has_mask() else [EXPORT, OPENVINO]
    return {EAGER: partial(in_pytorch, model)} | {peer: _ROUTES[peer](path, 1) for peer in runtimes}


def _lossy(route: Route, model: nn.Module, timed: Sequence[np.ndarray], judged: Sequence[np.ndarray]) -> Contender:
    kept = confident_objects_kept([in_pytorch(model, pixels) for pixels in judged], [route(p) for p in judged])
    return Contender(lambda i: route(timed[i]), lambda *_: kept)


def _race(
    track: Track,
    work: str,
    model: nn.Module,
    photos: Sequence[np.ndarray],
    exact: dict[str, Route],
    lossy: dict[str, Contender] | None = None,
) -> Laps:
    agreement = agreement_with(model, photos)
    contenders = {name: Contender(lambda i, route=route: route(photos[i]), agreement) for name, route in exact.items()}
    return track.race(work, contenders | (lossy or {}), len(photos))

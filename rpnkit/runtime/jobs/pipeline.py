"""From photo files to COCO rows, on every core and in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.runtime.cores import cores
from rpnkit.runtime.jobs.drawing import draw_detections, drawing_path, save_drawing
from rpnkit.runtime.jobs.results import Row, coco_rows
from rpnkit.runtime.model import Model, load
from rpnkit.runtime.photos import Photo, read_photo
from rpnkit.runtime.preprocessing import recipe_of

_MOST_WORKERS = 8  # on the CPU each holds a network's activations


@dataclass(frozen=True)
class PhotoResult:
    photo: Photo
    rows: list[Row]
    error: str | None = None  # why the photo has no rows; it names the photo
    photo_size: tuple[int, int] = (0, 0)  # height and width, once it is read


def load_for_photos(path: StrPath, device: str | None, count: int) -> Model:
    """Load a model for `detect_photos` on `count` photos.

    Whole photos side by side scale better than threads inside one, so ONNX Runtime gets only the cores left over.
    """
    return load(path, device, threads=cores() - min(cores(), _MOST_WORKERS, max(count, 1)) + 1)


def detect_photos(
    model: Model,
    photos: Iterable[Photo],
    *,
    batch_size: int | None = None,
    workers: int | None = None,
    draw: StrPath | None = None,
) -> Iterator[PhotoResult]:
    """Each photo's result, in the order given. A photo that cannot be read or run gets an error, and the rest go on.

    Each worker takes its photos from file to rows, so one's decoding and pasting overlap another's inference.
    """
    recipe_of(model.spec)
    batch_size = model.batch_size(batch_size)
    workers = workers or min(cores() + (model.device != "cpu"), _MOST_WORKERS)
    share = 1 if batch_size == 1 else 2 * batch_size  # with room to fill batches from photos of mixed shapes
    remaining = iter(photos)
    pending: deque[Future[list[PhotoResult]]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        while chunk := list(islice(remaining, share)):
            pending.append(pool.submit(_process, model, chunk, batch_size, draw))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _process(model: Model, photos: list[Photo], batch_size: int, draw: StrPath | None) -> list[PhotoResult]:
    try:
        pixels = [read_photo(photo.path, name=photo.name) for photo in photos]
        found = model.detect(pixels, batch_size)
        results = [
            PhotoResult(p, coco_rows(model.spec, d, p.name), photo_size=d.photo_size)
            for p, d in zip(photos, found, strict=True)
        ]
    except InputError as error:
        if len(photos) > 1:  # one at a time, so that only the photo at fault is lost
            return [result for photo in photos for result in _process(model, [photo], batch_size, draw)]
        name = photos[0].name
        return [PhotoResult(photos[0], [], str(error) if name in str(error) else f"{name}: {error}")]
    if draw is not None:
        for photo, picture, detections in zip(photos, pixels, found, strict=True):
            save_drawing(drawing_path(draw, photo.name), draw_detections(model.spec, picture, detections))
    return results

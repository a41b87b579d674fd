"""From photo files to COCO rows, on every core and in bounded memory."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice

from rpnkit.errors import InputError, RequirementError
from rpnkit.files import StrPath
from rpnkit.runtime.cores import cores
from rpnkit.runtime.detections import Detections
from rpnkit.runtime.faults import is_out_of_memory, may_pass
from rpnkit.runtime.jobs.drawing import draw_detections, drawing_path, save_drawing
from rpnkit.runtime.jobs.results import Row, coco_rows
from rpnkit.runtime.model import Model, load
from rpnkit.runtime.photos import Photo, read_photo
from rpnkit.runtime.photos.depth import check_bit_depth
from rpnkit.runtime.postprocessing import check_min_score
from rpnkit.runtime.preprocessing import recipe_of

_MOST_WORKERS = 8  # on the CPU each holds a network's activations
RETRY_PAUSES = (0.0, 0.5, 2.0)  # seconds before each further try after a fault of the machine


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
    min_score: float | None = None,
    bit_depth: int | None = None,
) -> Iterator[PhotoResult]:
    """Each photo's result, in the order given. A photo that is at fault gets an error, and the rest go on.

    Each worker takes its photos from file to rows, so one's decoding and pasting overlap another's inference.
    After a fault of the machine, such as memory, the photos are tried again alone. If it lasts, it is raised.
    """
    recipe_of(model.spec)
    check_min_score(min_score)
    check_bit_depth(bit_depth)
    task = _Task(model, model.batch_size(batch_size), draw, min_score, bit_depth)
    workers = workers or min(cores() + (model.device != "cpu"), _MOST_WORKERS)
    share = 1 if task.batch_size == 1 else 2 * task.batch_size  # with room to fill batches from photos of mixed shapes
    remaining = iter(photos)
    pending: deque[tuple[list[Photo], Future[list[PhotoResult] | None]]] = deque()

    def oldest_results() -> list[PhotoResult]:
        chunk, future = pending.popleft()
        if (results := future.result()) is not None:
            return results
        wait([other for _, other in pending])  # so that the memory of the other workers is free
        return [task.retry(photo) for photo in chunk]

    pool = ThreadPoolExecutor(workers)
    try:
        while chunk := list(islice(remaining, share)):
            pending.append((chunk, pool.submit(task.attempt, chunk)))
            if len(pending) > 2 * workers:
                yield from oldest_results()
        while pending:
            yield from oldest_results()
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class _Task:
    """What is done to each photo."""

    model: Model
    batch_size: int
    draw: StrPath | None
    min_score: float | None
    bit_depth: int | None

    def attempt(self, photos: list[Photo]) -> list[PhotoResult] | None:
        """None after a fault that may pass. The error is let go, since its traceback holds the photos' memory."""
        try:
            return self._process(photos)
        except Exception as error:
            if not may_pass(error):
                raise
        return None

    def retry(self, photo: Photo) -> PhotoResult:
        for pause in RETRY_PAUSES:
            time.sleep(pause)
            try:
                return self._process([photo])[0]
            except Exception as error:
                if not may_pass(error):
                    raise
                if is_out_of_memory(error):
                    fault, remedy = "Memory ran out", "Free some, or use smaller photos"
                else:
                    fault, remedy = f"The machine failed ({error})", "Check its disks, network and GPU"
        raise RequirementError(f"{fault} on {photo.name}, also when it was tried alone. {remedy}, and run this again.")

    def _process(self, photos: list[Photo]) -> list[PhotoResult]:
        try:
            pixels = [read_photo(photo.path, self.bit_depth, name=photo.name, spec=self.model.spec) for photo in photos]
            found = self.model.detect(pixels, self.batch_size, min_score=self.min_score)
            results = [self._result(photo, detections) for photo, detections in zip(photos, found, strict=True)]
        except InputError as error:
            if may_pass(error):
                raise
            if len(photos) > 1:  # one at a time, so that only the photo at fault is lost
                return [result for photo in photos for result in self._process([photo])]
            name = photos[0].name
            return [PhotoResult(photos[0], [], str(error) if name in str(error) else f"{name}: {error}")]
        if self.draw is not None:
            for photo, picture, detections in zip(photos, pixels, found, strict=True):
                save_drawing(drawing_path(self.draw, photo.name), draw_detections(self.model.spec, picture, detections))
        return results

    def _result(self, photo: Photo, detections: Detections) -> PhotoResult:
        rows = coco_rows(self.model.spec, detections, photo.name, photo.image_id)
        return PhotoResult(photo, rows, photo_size=detections.photo_size)

"""`run` on Ray Data: a pool of actors, each with one loaded model, that write sharded results."""

import hashlib
import io
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from rpnkit.errors import InputError, RequirementError, RpnkitError, require
from rpnkit.files import StrPath, refuse_overwriting, resolved
from rpnkit.runtime.faults import is_out_of_memory
from rpnkit.runtime.formats.sidecar import is_engine, sidecar_path
from rpnkit.runtime.jobs.drawing import drawing_path
from rpnkit.runtime.jobs.pipeline import detect_photos
from rpnkit.runtime.jobs.results import Row, write_results
from rpnkit.runtime.model import Model, gpu_index, load, read_spec
from rpnkit.runtime.photos import Photo
from rpnkit.runtime.photos.depth import check_bit_depth
from rpnkit.runtime.postprocessing import check_min_score
from rpnkit.runtime.preprocessing import recipe_of

if TYPE_CHECKING:
    from rpnkit.runtime.scale_out.shards import ShardFolder


@dataclass(frozen=True)
class RaySummary:
    photos: int
    detections: int  # in the shards of this call
    shards: int
    resumed: int  # how many of the shards were finished before this call
    errors: list[str]  # one for each photo that has no results, in any shard


@dataclass(frozen=True)
class _Job:
    files: Any  # a reference to the model's files by name, the model first: the nodes need no copy of their own
    device: str
    batch_size: int | None
    draw: str | None
    min_score: float | None
    bit_depth: int | None
    folder: "ShardFolder"


def run_on_ray(
    model_path: StrPath,
    paths: Sequence[StrPath],
    output_dir: StrPath,
    *,
    address: str | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    draw: StrPath | None = None,
    min_score: float | None = None,
    bit_depth: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> RaySummary:
    """Write COCO results to `output_dir`/part-N.json, skipping the shards that an earlier call finished.

    Args:
        paths: files and folders, which like `output_dir` may be URIs.
        address: a cluster's; None starts a local Ray.
        device: "cpu" or "cuda"; None uses the cluster's GPUs if it has any.
        workers: None is one for each GPU, or for each core.
        progress: called with how many shards are finished, and how many there are.
    """
    require("ray", "ray", "Running on Ray")
    require("pyarrow", "ray", "Running on Ray")
    from rpnkit.runtime.scale_out.cluster import cluster
    from rpnkit.runtime.scale_out.locations import list_photos, resolve
    from rpnkit.runtime.scale_out.shards import ShardFolder

    recipe_of(read_spec(model_path))
    check_min_score(min_score)
    check_bit_depth(bit_depth)
    if device is not None and gpu_index(model_path, device):
        raise InputError(f"Ray gives each worker its own GPU, so the device must be cpu or cuda, not {device}.")
    if workers is not None and workers < 1:
        raise InputError(f"There must be at least 1 worker, not {workers}.")
    model = Path(model_path)
    files = {path.name: path.read_bytes() for path in (model, sidecar_path(model))[: 1 + is_engine(model)]}
    photos, folder = list_photos([str(path) for path in paths]), ShardFolder(*resolve(str(output_dir)))
    if draw is not None:
        refuse_overwriting((drawing_path(draw, photo.name) for photo in photos), (photo.path for photo in photos))
    drawings = None if draw is None else str(resolved(draw))
    options = {"--min-score": min_score, "--bit-depth": bit_depth, "--draw": drawings}
    shards = folder.start(hashlib.sha256(b"".join(files.values())).hexdigest(), photos, options)
    waiting, detections = folder.unfinished(len(shards)), 0
    resumed = len(shards) - len(waiting)
    try:
        if waiting:
            import ray

            with cluster(address):
                device, workers = _placement(ray.cluster_resources(), model, device, workers, fixed=address is None)
                job = _Job(ray.put(files), device, batch_size, drawings, min_score, bit_depth, folder)
                tasks = [{"index": index, "photos": pickle.dumps(shards[index])} for index in waiting]
                for finished, count in enumerate(_execute(job, tasks, min(workers, len(tasks))), resumed + 1):
                    detections += count
                    if progress:
                        progress(finished, len(shards))
    finally:
        folder.remove_scratch()
    if lost := folder.unfinished(len(shards)):
        raise InputError(f"{len(lost)} shards are not in {output_dir}. Give a folder that every node shares.")
    return RaySummary(len(photos), detections, len(shards), resumed, folder.errors())


def _placement(
    resources: dict[str, float], model: Path, device: str | None, workers: int | None, fixed: bool
) -> tuple[str, int]:
    """The workers' device and their number. Only a cluster that is not `fixed` can grow to more."""
    on_gpu = gpu_index(model, device) is not None or (device is None and resources.get("GPU", 0) >= 1)
    unit = "GPU" if on_gpu else "CPU"
    available = int(resources.get(unit, 0))
    if (workers or 1) > available and (fixed or workers is None):
        raise RequirementError(f"Each worker needs a {unit}, and Ray has {available}, too few for {workers or 1}.")
    return "cuda" if on_gpu else "cpu", workers or available


def _execute(job: _Job, tasks: list[dict[str, Any]], workers: int) -> Iterator[int]:
    """Each shard's count of detections, as it is finished."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    results = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map(
        _Worker,
        fn_constructor_args=(job,),
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
        num_gpus=int(job.device == "cuda"),
    )
    try:
        for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
            if failure := batch["failure"][0]:
                raise RpnkitError(
                    f"On a Ray worker: {failure}\nThe finished shards are kept, and the same command resumes."
                )
            yield int(batch["detections"][0])
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
        raise RequirementError(
            f"Ray's workers keep dying, as when memory runs out. Run this again to resume. {error}"
        ) from error


class _Worker:
    def __init__(self, job: _Job) -> None:
        self.job = job
        self.model: Model | None = None

    def __call__(self, task: dict[str, Any]) -> dict[str, Any]:
        """Failures are returned, since Ray would bury a raised one in a traceback."""
        try:
            self.model = self.model or self._load()
            return {"detections": self._run_shard(self.model, task), "failure": ""}
        except (RpnkitError, OSError) as error:
            return {"detections": 0, "failure": str(error)}
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return {"detections": 0, "failure": "Memory ran out. Free some, or use fewer workers."}

    def _load(self) -> Model:
        import ray

        files = ray.get(self.job.files)
        with TemporaryDirectory() as scratch:
            for name, content in files.items():
                Path(scratch, name).write_bytes(content)
            return load(Path(scratch, next(iter(files))), self.job.device, threads=1)

    def _run_shard(self, model: Model, task: dict[str, Any]) -> int:
        job, index = self.job, int(task["index"])
        errors: list[str] = []
        digests: list[bytes] = []
        job.folder.begin(index)

        def photos() -> Iterator[Photo]:
            for located in pickle.loads(task["photos"]):
                fetched = located.fetch()
                digests.append(fetched.digest())
                if fetched.error:
                    errors.append(fetched.error)
                else:
                    yield Photo(io.BytesIO(fetched.content), located.name, located.image_id)

        def rows() -> Iterator[list[Row]]:
            results = detect_photos(
                model,
                photos(),
                batch_size=job.batch_size,
                workers=1 if job.device == "cpu" else None,  # a GPU needs several to keep it fed
                draw=job.draw,
                min_score=job.min_score,
                bit_depth=job.bit_depth,
            )
            for result in results:
                errors.extend(filter(None, [result.error]))
                yield result.rows

        with TemporaryDirectory() as scratch:
            count = write_results(shard := Path(scratch, "shard.json"), rows())
            job.folder.finish(index, shard.read_bytes(), errors, digests)
        return count

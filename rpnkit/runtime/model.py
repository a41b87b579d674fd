"""A loaded model: one interface over every backend."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from rpnkit.errors import InputError, unknown_name
from rpnkit.files import StrPath
from rpnkit.runtime.backends.onnx_runner import OnnxRunner
from rpnkit.runtime.backends.runner import Outputs, Runner, Timings
from rpnkit.runtime.detections import Detections
from rpnkit.runtime.formats import onnx_file
from rpnkit.runtime.formats.sidecar import is_engine, read_sidecar
from rpnkit.runtime.inputs import checked_feeds
from rpnkit.runtime.pixels import Pixels
from rpnkit.runtime.postprocessing import check_min_score, postprocess
from rpnkit.runtime.preprocessing import Batch, check_batch_size, iter_batches
from rpnkit.spec import ModelSpec
from rpnkit.spec.model import Target


class Model:
    """Use it in a `with` block, which owns its memory. Threads may share it; what it returns is the caller's own."""

    def __init__(self, runner: Runner) -> None:
        self._runner: Runner | None = runner
        self.spec, self.backend, self.lowering = runner.spec, runner.backend, runner.lowering
        self.device = "cpu" if runner.gpu is None else f"cuda:{runner.gpu}"
        self.max_batch = runner.max_batch  # an engine's; an ONNX file takes any
        self.traits = runner.traits
        self.bodies = runner.bodies

    def infer(self, arrays: Mapping[str, Any], timings: Timings | None = None) -> Outputs:
        """Run on host arrays, or on a GPU's by DLPack, and return every output on the host.

        `timings`, if given, gets the seconds spent under "copies" and "model".
        """
        if (runner := self._runner) is None:
            raise InputError("The model is closed. Use it inside its `with` block, or load it again.")
        if timings is not None:
            timings.update(copies=0.0, model=0.0)
        return runner.run(checked_feeds(runner, arrays), timings)

    def detect(
        self, photos: Sequence[Pixels], batch_size: int | None = None, *, min_score: float | None = None
    ) -> list[Detections]:
        """The detections in each photo [H, W, C], in RGB order. They do not depend on `batch_size` or the other photos.

        With `min_score`, only those that score at least that much.
        """
        check_min_score(min_score)
        found: dict[int, Detections] = {}
        for batch in iter_batches(self.spec, photos, self.batch_size(batch_size)):
            detections = self.postprocess(batch, self.infer(batch.inputs), min_score=min_score)
            found.update(zip(batch.positions, detections, strict=True))
        return [found[position] for position in range(len(found))]

    def preprocess(self, photos: Sequence[Pixels], batch_size: int | None = None) -> list[Batch]:
        """The inputs for these photos: a batch for each input shape, split at `batch_size` or an engine's limit."""
        return list(iter_batches(self.spec, photos, self.max_batch if batch_size is None else batch_size))

    def postprocess(self, batch: Batch, outputs: Outputs, *, min_score: float | None = None) -> list[Detections]:
        """The detections of the photos at `batch.positions`."""
        return postprocess(self.spec, batch, outputs, min_score=min_score)

    def batch_size(self, wanted: int | None = None) -> int:
        """`wanted`, checked, or else the default: an engine's largest batch, and 1 for an ONNX file."""
        if wanted is None:
            return self.max_batch or 1
        check_batch_size(wanted)
        if self.max_batch and wanted > self.max_batch:
            raise InputError(
                f"The batch size is {wanted}, but this engine takes at most {self.max_batch}. "
                f"Lower it, or rebuild the engine with --max-batch {wanted}."
            )
        return wanted

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    path: StrPath, device: str | None = None, threads: int | None = None, *, bodies: Target | None = None
) -> Model:
    """Load an ONNX file into ONNX Runtime, or a `.plan` into TensorRT.

    Args:
        device: "cpu", "cuda" or "cuda:N". None is the CPU for an ONNX file, and the first GPU for an engine.
        threads: how many ONNX Runtime uses for one call on the CPU. None is one for each core that it may use.
        bodies: run an ONNX file as it is written for this target. None is the device's own, whatever the file calls.
    """
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}, but must be at least 1.")
    if bodies not in (None, *get_args(Target)):
        raise InputError(unknown_name("target", str(bodies), get_args(Target)))
    gpu = gpu_index(path, device)
    if not is_engine(path):
        return Model(OnnxRunner(path, gpu, threads, bodies))
    if bodies is not None:
        raise InputError(f"bodies={bodies!r} is for an ONNX file, but {path} is an engine. Leave it out.")
    if gpu is None:
        raise InputError(f"The engine {path} runs only on a GPU. On the CPU, use the ONNX file that it was built from.")
    from rpnkit.runtime.backends.engine_runner import EngineRunner

    return Model(EngineRunner(path, gpu))


def gpu_index(path: StrPath, device: str | None) -> int | None:
    """The GPU that `load` would use, or None for the CPU."""
    if device is None:
        return 0 if is_engine(path) else None
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device).lower())):
        raise InputError(f"Unknown device {device!r}. Use cpu, cuda or cuda:N.")
    return None if match[0] == "cpu" else int(match[1] or 0)


def read_spec(path: StrPath) -> ModelSpec:
    """What an ONNX file or an engine is, without loading it into a backend."""
    if is_engine(path):
        return read_sidecar(path).model
    return onnx_file.spec_of(onnx_file.read_proto(path), path)

"""MODEL.plan.json: what an engine is, and what it was built with. The engine itself stays a raw TensorRT plan."""

import hashlib
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from rpnkit.errors import InputError
from rpnkit.files import StrPath
from rpnkit.runtime.formats.onnx_file import check_exists, parse_json
from rpnkit.spec import ModelSpec, limits
from rpnkit.spec.record import Record, versions_up_to

ENGINE_SUFFIXES = (".plan", ".engine", ".trt")
Package = Literal["tensorrt", "tensorrt_rtx"]


class ShapeRange(Record):
    """The shapes that an engine accepts for one input, and the one that it is tuned for."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    def holds(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.min) and all(
            low <= side <= high for low, side, high in zip(self.min, shape, self.max, strict=False)
        )


class Sidecar(Record):
    title: ClassVar[str] = "engine metadata"

    format_version: Annotated[int, versions_up_to(2)] = 2
    model: ModelSpec
    onnx_sha256: str | None = None  # of the file that it was built from, which format 1 does not record
    lowering: str
    size: int  # of the engine, in bytes
    sha256: str  # likewise
    toolkit: Package
    tensorrt_version: str
    gpu: str | None  # None if it was built for any GPU that TensorRT-RTX supports
    profile: dict[str, ShapeRange]

    @property
    def max_batch(self) -> int:
        return self.profile[self.model.input_names[0]].max[0]


def format_shape(shape: tuple[int, ...]) -> str:
    """As trtexec spells it: 1x3x800x1344."""
    return "x".join(map(str, shape))


def is_engine(path: StrPath) -> bool:
    return Path(path).suffix.lower() in ENGINE_SUFFIXES


def sidecar_path(plan: StrPath) -> Path:
    return Path(f"{plan}.json")


def read_sidecar(plan: StrPath) -> Sidecar:
    """The metadata beside an engine. `read_engine` also checks that it belongs to that engine."""
    check_exists(plan)
    path = sidecar_path(plan)
    if not path.is_file():
        raise InputError(f"The engine's metadata {path} is missing. Copy it with the engine, or run `rpnkit build`.")
    with path.open("rb") as file:
        sidecar = Sidecar.from_dict(parse_json(file.read(limits.MAX_TEXT_BYTES + 1), str(path)))
    if set(sidecar.profile) != set(sidecar.model.input_names) or not all(r.max for r in sidecar.profile.values()):
        raise InputError(f"The profile in {path} does not fit the model's inputs. Run `rpnkit build` again.")
    if (size := Path(plan).stat().st_size) != sidecar.size:
        raise InputError(
            f"The engine {plan} has {size:,} bytes, but {path.name} records {sidecar.size:,}: it is truncated, "
            "or from another build. Copy both files again, or run `rpnkit build`."
        )
    return sidecar


def read_engine(plan: StrPath) -> tuple[bytes, Sidecar]:
    """An engine's bytes and its metadata, once the hash shows that they belong together."""
    sidecar, engine = read_sidecar(plan), Path(plan).read_bytes()
    if hashlib.sha256(engine).hexdigest() != sidecar.sha256:
        raise InputError(
            f"The engine {plan} does not have the hash in {sidecar_path(plan).name}: it is damaged, "
            "or from another build. Copy both files again, or run `rpnkit build`."
        )
    return engine, sidecar


def is_built_from(plan: StrPath, onnx: StrPath) -> bool:
    """Whether the engine's metadata shows that it was built from this very ONNX file. That of format 1 cannot."""
    try:
        recorded = read_sidecar(plan).onnx_sha256
    except InputError:
        return False
    return recorded == hashlib.sha256(Path(onnx).read_bytes()).hexdigest()

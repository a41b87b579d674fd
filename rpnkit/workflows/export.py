"""`export`: from a SOURCE to one ONNX file."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import get_args

from rpnkit.errors import InputError, require, unknown_name
from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.progress import Progress
from rpnkit.files import StrPath, check_outputs
from rpnkit.frameworks import Source
from rpnkit.garbage import rare_collections
from rpnkit.report.description import assumptions
from rpnkit.runtime.formats.sidecar import is_engine
from rpnkit.runtime.photos import find_photos
from rpnkit.runtime.preprocessing import recipe_of
from rpnkit.spec import ModelSpec
from rpnkit.spec.model import Precision, Target
from rpnkit.workflows.sources import SourceLike, SourceOptions, refuse_unused


@dataclass(frozen=True)
class ExportOptions:
    """The keywords of `to_onnx`."""

    precision: Precision = "fp32"
    calibration: Sequence[StrPath | Array] | None = None
    min_agreement: float | None = None
    bit_depth: int | None = None  # of the calibration photos
    target: Target = "cpu"
    end_to_end: bool = False
    inline: bool = False

    def __post_init__(self) -> None:
        for option, known in (("precision", get_args(Precision)), ("target", get_args(Target))):
            if getattr(self, option) not in known:
                raise InputError(unknown_name(option, str(getattr(self, option)), known))
        if self.precision != "int8":
            given = {"--calibration": self.calibration, "--min-agreement": self.min_agreement}
            refuse_unused("without --precision int8", given | {"--bit-depth": self.bit_depth})

    def calibration_files(self) -> list[Path]:
        paths = [item for item in self.calibration or () if isinstance(item, str | PathLike)]
        return [Path(str(photo.path)) for photo in find_photos(paths)] if paths else []

    def foreseen(self, source: Source) -> ModelSpec:
        """What the file's metadata will say, as far as that is known before tracing and calibrating."""
        if self.end_to_end or self.precision == "int8":
            recipe_of(source.spec)
        return source.spec.model_copy(
            update={"precision": self.precision, "target": self.target, "end_to_end": self.end_to_end}
        )

    def write(self, source: Source, path: StrPath, progress: Progress) -> ModelSpec:
        from rpnkit.export import to_onnx

        keywords = {name: value for name, value in vars(self).items() if value is not None}
        with progress.working("Exporting") as show_phase:
            return to_onnx(source, path, progress=show_phase, **keywords)


@rare_collections()
def export(
    source: SourceLike,
    output: StrPath,
    opening: SourceOptions,
    proposals_only: bool,
    exporting: ExportOptions,
    progress: Progress,
) -> ModelSpec:
    check_outputs([output], [*opening.files(source), *exporting.calibration_files()])
    if is_engine(output):
        raise InputError(f"{output} is an engine's name. Export to MODEL.onnx, and then run `rpnkit build` on that.")
    for module in ("torch", "torchvision", "onnxscript"):
        require(module, "export", "Exporting")
    with progress.working("Loading the source"):
        opened = opening.open(source, proposals_only, progress)
    if assumed := assumptions(exporting.foreseen(opened)):
        progress.say(assumed)
    return exporting.write(opened, output, progress)

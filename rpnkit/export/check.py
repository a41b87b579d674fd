"""Running a file against the model's own call before it is kept. It needs no photos: see `Recording`."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NoReturn

import numpy as np
import onnx_ir as ir
import torch

from rpnkit import runtime
from rpnkit.errors import InputError, RpnkitError
from rpnkit.export.conditions import Conditions
from rpnkit.export.networks import ordinary_sizes, side_multiple
from rpnkit.export.planting import Arrays, PlantedFile, RunFailed
from rpnkit.export.size_search import SizeSearch, Trial, WrongAtEverySize
from rpnkit.frameworks import Source
from rpnkit.frameworks.live.frameworkless import PlainSteps
from rpnkit.frameworks.live.original import made_up_photo, only_size
from rpnkit.frameworks.live.recording import TOLERANCES, Recording
from rpnkit.frameworks.live.refusals import describe_error
from rpnkit.reference import Detector
from rpnkit.runtime.preprocessing import network_size, recipe_of
from rpnkit.spec import ModelSpec
from rpnkit.spec.sizes import ValidSizes

_SMALL_SIZE = (96, 160)
_PHOTO_SIZES = ((61, 601), (201, 601), (480, 640))
_GREY_LEVELS = 0.5  # resizers round their coordinates differently, by a few hundredths of a level
_ROUNDING_MARGIN, _LEAST_ROUNDING = 10, 1e-6  # for a trial that breaks one of the trace's conditions
_NOT_FOLLOWED = (
    "Look there for a patched function, a hook, randomness, or code that treats a size or a tensor's value as a "
    "Python number, which tracing cannot follow."
)
_TOO_NARROW = "float16 may be too coarse or too narrow for this network. Export it with --precision fp32."
_WITHOUT_END_TO_END = "Export it without --end-to-end."


def check_file(contents: Sequence[bytes], source: Source, spec: ModelSpec, conditions: Conditions) -> ModelSpec:
    """`spec` with the sizes that a serialized model is right for. `contents` has it with each set of bodies to run.

    Raises:
        InputError: if it differs from the call of `source` in a way that no bound on the sizes keeps out.
    """
    _check_preprocessing(source)
    search, recipe = SizeSearch(conditions, side_multiple(spec)), spec.preprocess
    trials = _Trials(contents, source, spec, search)
    try:
        if size := only_size(recipe):
            if failed := next((t for t in (Trial(3, *size), Trial(1, *size)) if not trials.passes(t)), None):
                raise WrongAtEverySize(failed)
            valid_sizes: ValidSizes | None = ValidSizes(smallest=size, largest=size)
        else:
            least = min(2 * round(spec.proposals.min_size), 1024)  # or every box would be too small to propose
            small_size = (max(_SMALL_SIZE[0], least), max(_SMALL_SIZE[1], least))
            valid_sizes = search.run(small_size, trials.passes)
    except WrongAtEverySize as error:
        _refuse(trials.faults[error.args[0]], _TOO_NARROW if spec.precision == "fp16" else _NOT_FOLLOWED)
    if valid_sizes and not all(valid_sizes.admits(*size) for size in ordinary_sizes(spec)):
        _refuse(
            f"tracing fixed a size, so it would be right only for padded sizes {valid_sizes}, which leaves out "
            f"ordinary photos. For example, {next(iter(trials.faults.values()), 'larger ones could not be tried')}",
            "Count with // on the tensor's own sizes, with no int() or branch, or give the model a fixed_size.",
        )
    if not trials.found_boxes:
        raise InputError(
            "The exported file could not be checked, and was not kept: the model returns no boxes, even for objects "
            "that are planted in its heads' outputs. Check its score thresholds and its smallest box size."
        )
    return spec.replace(valid_sizes=valid_sizes)


def check_end_to_end(content: bytes, source: Source, spec: ModelSpec) -> None:
    """Run a final file on a photo. Around the graph that `check_file` saw, it must do what the runtime does."""
    assert source.original is not None
    inner_spec = spec.replace(end_to_end=False)
    photo = made_up_photo(*_cheap_photo_size(inner_spec), source.spec.preprocess)
    (batch,) = runtime.preprocess(inner_spec, [photo])
    height, width = batch.inputs["images"].shape[2:]
    recording = source.original.record(1, height, width, "cpu")
    inner_names = {name: spec.graph_name(name) for name in spec.output_names}
    try:
        file = PlantedFile(content, [*inner_spec.input_names, *inner_names.values()])
        tensors = file.run_on({"photos": photo[None]}, recording)
    except RunFailed as failure:
        _refuse(f"on a made-up photo, {failure}", _WITHOUT_END_TO_END)
    _compare_inputs(batch.inputs, tensors, spec, _GREY_LEVELS, _WITHOUT_END_TO_END)
    (expected,) = runtime.postprocess(inner_spec, batch, {name: tensors[inner] for name, inner in inner_names.items()})
    (actual,) = runtime.postprocess(spec, batch, tensors)
    if not len(expected):
        _refuse("it finds none of the objects that are planted in its heads' outputs", _WITHOUT_END_TO_END)
    if not (np.array_equal(actual.scores, expected.scores) and np.allclose(actual.boxes, expected.boxes, atol=1e-3)):
        _refuse("it brings the boxes back to the photo's pixels differently", _WITHOUT_END_TO_END)


def _cheap_photo_size(spec: ModelSpec) -> tuple[int, int]:
    """A thin photo stays small when it is resized. The last one is an ordinary photo's, which every file takes."""
    for size in _PHOTO_SIZES[:-1]:
        with suppress(InputError):
            network_size(spec, size)
            return size
    return _PHOTO_SIZES[-1]


def _refuse(fault: str, remedy: str) -> NoReturn:
    raise InputError(f"The exported file does not match the model's own call, and was not kept: {fault}. {remedy}")


def _check_preprocessing(source: Source) -> None:
    recipe = source.spec.preprocess
    if recipe is None:
        return
    photo = made_up_photo(75, 101, recipe)
    expected, actual = source.inputs(photo), runtime.preprocess(source.spec, [photo])[0].inputs
    # A model in half precision rounds its pixels too.
    rounding = 4 * 255 * torch.finfo(source.original.dtype if source.original else torch.float32).eps
    remedy = "Look for a patch, a hook or a subclass in the model's resizing and normalising."
    _compare_inputs(expected, actual, source.spec, _GREY_LEVELS + rounding, remedy)


def _compare_inputs(expected: Arrays, actual: Arrays, spec: ModelSpec, grey_levels: float, remedy: str) -> None:
    recipe = recipe_of(spec)
    if expected["images"].shape != actual["images"].shape or (expected["image_sizes"] != actual["image_sizes"]).any():
        _refuse("it would resize or pad a photo to another size", remedy)
    levels = (np.abs(expected["images"] - actual["images"]).max((0, 2, 3)) * recipe.std).max() / recipe.pixel_scale
    if not levels <= grey_levels:
        _refuse(f"it would prepare a photo differently, by {levels:.3g} grey levels", remedy)


class _Trials:
    def __init__(self, contents: Sequence[bytes], source: Source, spec: ModelSpec, search: SizeSearch) -> None:
        self.files, self.spec, self.search = [PlantedFile(content) for content in contents], spec, search
        self.original = source.original or PlainSteps(Detector(spec, {}), spec)
        self.faults: dict[Trial, str] = {}
        self.found_boxes = False

    def passes(self, trial: Trial) -> bool:
        try:
            recording = self._record(trial)
            tolerance = TOLERANCES[self.spec.precision]
            faults = (recording.first_difference(file.run(recording), tolerance) for file in self.files)
            fault = next(filter(None, faults), None)
            if trial.in_doubt and not fault:
                fault = recording.first_difference(self._as_traced.run(recording), self._strict_tolerance)
        except RunFailed as failure:
            fault = str(failure)
        if fault:
            self.faults[trial] = f"on {trial}, {fault}"
        else:
            self.found_boxes |= recording.has_boxes()
        return not fault

    def _record(self, trial: Trial) -> Recording:
        try:
            recording = self.original.record(trial.batch, trial.height, trial.width, "cpu", trial.crowded)
        except (MemoryError, RpnkitError):
            raise
        except Exception as error:  # it is the user's code
            raise RunFailed(f"the model itself fails with {describe_error(error)}") from error
        if self.spec.kind == "postprocessor":  # its heads' outputs are its inputs
            recording.tensors = {name: t for name, t in recording.tensors.items() if name not in recording.planted}
        return recording

    @cached_property
    def _as_traced(self) -> PlantedFile:
        graph = self.search.conditions.graph
        assert graph is not None
        return PlantedFile(ir.to_proto(graph).SerializeToString())

    @cached_property
    def _strict_tolerance(self) -> float:
        """A branch that went the wrong way may change little on one image, so measure what rounding alone does."""
        recording = self._record(self.search.plain_trial())
        actual = self._as_traced.run(recording)
        if fault := recording.first_difference(actual):
            _refuse(f"on {self.search.plain_trial()}, {fault}", _NOT_FOLLOWED)
        return _ROUNDING_MARGIN * max(recording.rounding(actual), _LEAST_ROUNDING)

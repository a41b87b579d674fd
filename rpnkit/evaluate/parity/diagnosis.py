"""Which stage of an image model differs from its source.

Each step of the reference is fed the deployed model's own input to that step. Rounding then cannot build up from one
step to the next, so a step that differs is at fault itself.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from rpnkit.errors import InputError
from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.exact import compare_proposals
from rpnkit.evaluate.parity.expectations import expect_proposals
from rpnkit.evaluate.parity.exploring import without_nms
from rpnkit.evaluate.parity.findings import ImageParity, StageCheck, Tolerance
from rpnkit.evaluate.parity.first_stage import on_device_of, run_to_proposals
from rpnkit.evaluate.parity.matching import Rows, malformation, match
from rpnkit.evaluate.parity.near_misses import NearMisses, Selection, Standing
from rpnkit.evaluate.parity.tolerances import CONTRACT
from rpnkit.evaluate.parity.witness import Hearing
from rpnkit.frameworks.source import Source
from rpnkit.reference.detector import by_file_name
from rpnkit.spec import Backend, Step, head_names
from rpnkit.spec.steps import PER_LEVEL

_GREY_LEVELS = 0.1  # resizers round their coordinates differently, by a few hundredths of a level
_POOLING = 1e-3  # RoIAlign is float32 at every precision
_FLOAT32 = 1e-5  # a few steps in exp, and in what follows from it
_SELECTION = Tolerance(name="exact", box_px=2e-3, box_share=1e-6, score=1e-5, iou=1e-5)
# What the report calls the standard steps. Steps of one title are told as one stage; any other goes by its name.
_TITLES = {
    "rpn_head": "RPN head",
    "box_pooling": "RoIAlign",
    "box_head": "box head",
    "pad_class_logits": "box head",
    "pad_box_deltas": "box head",
    "mask_pooling": "mask RoIAlign",
    "mask_head": "masks",
    "pick_masks": "masks",
    "keypoint_pooling": "keypoint RoIAlign",
    "keypoint_head": "keypoints",
    "pad_keypoints": "keypoints",
}


class _Measured(NamedTuple):
    error: float | None
    tolerance: float
    unit: str
    fault: str | None = None


@dataclass
class Diagnosis:
    """One image. `deployed` holds an instrumented copy's tensors; `computed` gets the reference's."""

    source: Source
    photo: Array | None
    deployed: Mapping[str, Array]
    tolerance: Tolerance | None  # None for quantised networks, which are not compared
    any_tie_order: bool
    computed: dict[str, Array] = field(default_factory=dict)
    _next_inputs: dict[str, Any] = field(default_factory=dict)  # the deployed tensor, or else the reference's

    @torch.no_grad()
    def run(self) -> list[StageCheck]:
        """The checks in the order in which the steps run. Several may have one name."""
        checks = [] if self.photo is None else [_check("resize", self._resize)]
        self._next_inputs = {name: self._tensor(name) for name in ("images", "image_sizes")}
        steps = self.source.spec.steps
        if self.source.detector is None:  # a user's own network is one stage: all that comes before its `Proposals`
            checks.append(_check("network", self._own_network))
            steps = tuple(self.source.spec.steps_of("propose"))
        for step in steps:
            checks.append(_check(_title(step), partial(_CHECKS[step], self, step)))
        return [check for check in checks if check is not None]

    def _resize(self) -> _Measured:
        assert self.photo is not None
        self.computed |= self.source.inputs(self.photo)
        wanted, given = (
            f"{tensors['image_sizes'][0].tolist()}, padded to {list(tensors['images'].shape[1:])}"
            for tensors in (self.computed, self.deployed)
        )
        if wanted != given:
            fault = f"The photo is resized to {given}, but should be {wanted}."
            return _Measured(None, _GREY_LEVELS, "grey levels", fault)
        recipe = self.source.spec.preprocess
        assert recipe is not None
        errors = np.abs(self.computed["images"] - self.deployed["images"]).max((0, 2, 3))
        return _Measured(float((errors * recipe.std).max() / recipe.pixel_scale), _GREY_LEVELS, "grey levels")

    def _own_network(self) -> _Measured | None:
        handed = run_to_proposals(self.source, self.deployed)
        self._next_inputs["images"] = handed["images"]
        return self._rounded({name: handed[name] for name in ("objectness", "deltas")})

    def _network(self, step: Step) -> _Measured | None:
        return self._rounded(self._run(step))

    def _pooling(self, step: Step) -> _Measured | None:
        return self._compare(self._run(step), _POOLING)

    def _padding(self, step: Step) -> _Measured | None:
        """A file may leave anything in the padding, which the next step does not read."""
        real_rows = len(self._next_inputs[step.inputs[0]])
        return self._rounded(self._run(step), np.s_[:, :real_rows])

    def _arithmetic(self, step: Step) -> _Measured | None:
        real_rows = int(self._next_inputs["proposal_counts"][0])
        return self._compare(self._run(step), _FLOAT32, np.s_[:, :real_rows])

    def _picking(self, step: Step) -> _Measured | None:
        """From the file's own logits this is exact. A file of format 1 has none, so its head's rounding shows here."""
        outputs = self._run(step)
        limit = _POOLING if step.inputs[0] in self.deployed else self.tolerance.mask if self.tolerance else None
        return self._compare(outputs, limit, absolute=True)

    def _proposals(self, step: Step) -> _Measured:
        self._hand_on(step)
        inputs = {name: self.deployed[name] for name in (*head_names(step.spec.levels), "image_sizes")}
        padded_size = None if self._next_inputs["images"] is None else self.deployed["images"].shape[2:]
        (expected,), (candidates,) = expect_proposals(step.spec, inputs, padded_size)
        self.computed |= {step.outputs[0]: expected.boxes[None], step.outputs[1]: expected.scores[None]}
        outputs = self._by_role(step, self.deployed)
        if fault := malformation(self.source.spec, outputs, 0):
            return _Measured(None, CONTRACT.box_px, "px", f"Its output {fault}")
        found = Rows.from_outputs(outputs, 0)
        return _of_boxes(compare_proposals("", step.spec, candidates, expected, found, self.any_tie_order), CONTRACT)

    def _detections(self, step: Step) -> _Measured:
        """The last bit of a softmax can decide which of two boxes suppresses the other, so witnesses count here too."""

        def select(step: Step) -> dict[str, Array]:
            return {name: tensor.cpu().numpy() for name, tensor in self._run(step).items()}

        self._hand_on(step)
        self.computed |= select(step)
        outputs = self._by_role(step, self.deployed)
        if fault := malformation(self.source.spec, outputs, 0):
            return _Measured(None, _SELECTION.box_px, "px", f"Its output {fault}")
        expected, found = Rows.from_outputs(self._by_role(step, self.computed), 0), Rows.from_outputs(outputs, 0)
        rows = Rows.from_outputs(self._by_role(step, select(without_nms(step, _SELECTION))), 0)
        near_misses = NearMisses(rows, np.full(len(rows), Standing.CERTAIN), np.zeros(len(rows), bool), {})
        partners = match(expected, found, _SELECTION)
        hearing = Hearing(Selection.of(self.source.spec), _SELECTION, expected, found, partners, near_misses)
        return _of_boxes(hearing.judge(""), _SELECTION)

    def _run(self, step: Step) -> dict[str, Any]:
        assert self.source.detector is not None
        return self.source.detector.run_step(step, self._next_inputs)

    def _hand_on(self, step: Step) -> None:
        self._next_inputs |= {name: self._tensor(name) for name in step.outputs}

    def _rounded(self, outputs: Mapping[str, Any], part: Any = ()) -> _Measured | None:
        return self._compare(outputs, self.tolerance.network if self.tolerance else None, part)

    def _compare(
        self, outputs: Mapping[str, Any], limit: float | None, part: Any = (), absolute: bool = False
    ) -> _Measured | None:
        """The largest error, as a share of its tensor's largest value. What the file lacks is left to the next step."""
        unit, errors = "in probability" if absolute else "relative", []
        for name, value in outputs.items():
            self._next_inputs[name] = self._deployed_like(name, value)
        for name, tensor in by_file_name(outputs).items():
            self.computed[name] = tensor.float().cpu().numpy()
            if limit is None or name not in self.deployed:
                continue
            wanted, given = self.computed[name][part], self.deployed[name][: len(tensor)][part]
            if wanted.shape != given.shape:
                return _Measured(
                    None, limit, unit, f"{name} is {list(given.shape)}, but should be {list(wanted.shape)}."
                )
            if not np.isfinite(given).all():
                return _Measured(None, limit, unit, f"{name} holds NaN or Inf.")
            scale = 1 if absolute else np.abs(wanted).max(initial=1e-12)
            errors.append(float(np.nan_to_num(np.abs(wanted - given).max(initial=0) / scale, nan=1)))
        return _Measured(max(errors), limit, unit) if errors and limit else None

    def _deployed_like(self, name: str, value: Any) -> Any:
        """The file's own tensor in place of the reference's `value`, without the padded rows that a file keeps."""
        if name in PER_LEVEL:
            return [self._deployed_like(f"{name}_{level}", tensor) for level, tensor in enumerate(value)]
        return self._tensor(name)[: len(value)] if name in self.deployed else value

    def _by_role(self, step: Step, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """A selecting step's outputs as `boxes`, `scores` and so on, whatever comes before that in their names."""
        return {name.rpartition("_")[2]: tensors[name] for name in step.outputs}

    def _tensor(self, name: str) -> torch.Tensor:
        tensor = on_device_of(self.source.detector or self.source.exportable, self.deployed[name])
        return tensor.float() if tensor.is_floating_point() else tensor


_CHECKS: Backend[Callable[[Diagnosis, Step], _Measured | None]] = Backend(
    "the diagnosis",
    {
        "network": Diagnosis._network,
        "propose": Diagnosis._proposals,
        "roi_align": Diagnosis._pooling,
        "pad_rows": Diagnosis._padding,
        "refine_boxes": Diagnosis._arithmetic,
        "class_scores": Diagnosis._arithmetic,
        "select_detections": Diagnosis._detections,
        "pick_class": Diagnosis._picking,
    },
)


def _title(step: Step) -> str:
    """A cascade's later steps end in their number, and so do their titles."""
    stem = step.name.rstrip("_0123456789")
    return _TITLES.get(stem, stem) + step.name.removeprefix(stem).replace("_", " ")


def _of_boxes(image: ImageParity, tolerance: Tolerance) -> _Measured:
    """Given the same input a stage has no harmless differences. The limit on its corners is in the matching."""
    wrong = [difference for difference in image.differences if difference.excuse in (None, "harmless")]
    fault = f"{image.matched} of {image.expected} boxes match. {wrong[0].sentence}" if wrong else None
    return _Measured(image.box_error if image.matched else None, max(tolerance.box_px, image.box_error), "px", fault)


def _check(name: str, measure: Callable[[], _Measured | None]) -> StageCheck | None:
    try:
        measured = measure()
    except KeyError as absent:
        return StageCheck(name=name, status="not run", detail=f"The model has no tensor named {absent}.")
    except (InputError, RuntimeError, IndexError) as error:  # such as too little memory: no fault of the model
        return StageCheck(name=name, status="not run", detail=f"The reference could not run this stage: {error}")
    if measured is None:
        return None
    diverges = measured.fault is not None or (measured.error or 0) > measured.tolerance
    return StageCheck(
        name=name,
        status="diverges" if diverges else "agrees",
        error=measured.error,
        tolerance=measured.tolerance,
        unit=measured.unit,
        detail=measured.fault or "",
    )

"""A model as an ordered list of steps. Every backend and tool is a loop over them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import Field, model_validator

from rpnkit.errors import InputError
from rpnkit.spec.detector import DetectionSpec, RefineSpec, RoiAlignSpec, ScoreSpec
from rpnkit.spec.proposals import ProposalSpec
from rpnkit.spec.record import Record

Entry = TypeVar("Entry")
Operation = Literal[
    "network", "propose", "roi_align", "pad_rows", "refine_boxes", "class_scores", "select_detections", "pick_class"
]

# The operations that have settings, and the type of those.
SPEC_TYPES: dict[str, type[Record]] = {
    "propose": ProposalSpec,
    "roi_align": RoiAlignSpec,
    "refine_boxes": RefineSpec,
    "class_scores": ScoreSpec,
    "select_detections": DetectionSpec,
}
# Each of these names a list with one tensor for each level. An exported file calls them `features_0` and so on.
PER_LEVEL = ("features", "objectness", "deltas")
# A model's outputs that hold a map inside each box. The runtime has a decoder for each.
EXTRA_OUTPUTS = ("masks", "keypoints")

_Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$", max_length=64)]


class Step(Record):
    """One operation, with its settings and the names of the tensors that it reads and writes."""

    name: _Name
    operation: Operation
    spec: Any = None  # of the type that `SPEC_TYPES` gives for the operation
    inputs: tuple[_Name, ...]
    outputs: Annotated[tuple[_Name, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _check(self) -> "Step":
        if not isinstance(self.spec, SPEC_TYPES.get(self.operation, type(None))):
            problem = "lacks its settings" if self.spec is None else "cannot take these settings"
            raise ValueError(f"the step {self.name} ({self.operation}) {problem}.")
        return self


class Backend(Generic[Entry]):
    """A table from each operation to what one backend or tool does for it."""

    def __init__(self, title: str, entries: Mapping[Operation, Entry]) -> None:
        self.title, self.entries = title, dict(entries)

    def __getitem__(self, step: Step) -> Entry:
        if step.operation not in self.entries:
            raise InputError(f"The step {step.name} needs the operation {step.operation}, which {self.title} lacks.")
        return self.entries[step.operation]


def standard_steps(
    proposals: ProposalSpec,
    box_pooling: RoiAlignSpec | None = None,
    detections: DetectionSpec | None = None,
    mask_pooling: RoiAlignSpec | None = None,
    *,
    keypoint_pooling: RoiAlignSpec | None = None,
    refinements: Sequence[RefineSpec] = (),
    scoring: ScoreSpec | None = None,
    mask_heads: int = 1,
    takes_images: bool = True,
) -> tuple[Step, ...]:
    """The steps of an R-CNN, as far as the specs that are given go.

    Args:
        refinements: for a cascade, one for each box head but the last. The heads are `box_head`, `box_head_2`...
        scoring: how the box heads' logits become scores. Without it they are the softmax of the last head's.
        mask_heads: how many heads' probabilities are averaged. They are `mask_head`, `mask_head_2`...
    """
    results = ("boxes", "scores", "counts")
    if not takes_images:
        return (_step("proposals", "propose", ("objectness", "deltas", "image_sizes"), results, proposals),)

    proposed = ("proposal_boxes", "proposal_scores", "proposal_counts") if detections else results
    steps = [
        _step("backbone", "network", ("images",), ("features",)),
        _step("rpn_head", "network", ("features",), ("objectness", "deltas")),
        _step("proposals", "propose", ("objectness", "deltas", "image_sizes", "images"), proposed, proposals),
    ]
    if detections:
        steps += _box_steps(box_pooling, refinements, scoring, detections)
    if mask_pooling:
        steps += _mask_steps(mask_pooling, mask_heads)
    if keypoint_pooling:
        steps += _keypoint_steps(keypoint_pooling)
    return tuple(steps)


def numbered(name: str, index: int) -> str:
    """The name of one of several like steps or tensors: `box_head` for index 0, then `box_head_2` and so on."""
    return f"{name}_{index + 1}" if index else name


def _box_steps(
    pooling: RoiAlignSpec | None,
    refinements: Sequence[RefineSpec],
    scoring: ScoreSpec | None,
    detections: DetectionSpec,
) -> list[Step]:
    steps, all_logits = [], []
    for index in range(len(refinements) + 1):
        name = partial(numbered, index=index)
        rois = (name("proposal_boxes"), "proposal_counts")
        packed_logits, packed_deltas = name("packed_class_logits"), name("packed_box_deltas")
        logits, deltas = name("class_logits"), name("box_deltas")
        all_logits.append(logits)
        steps += [
            _step(name("box_pooling"), "roi_align", ("features", *rois), (name("box_pooled"),), pooling),
            _step(name("box_head"), "network", (name("box_pooled"),), (packed_logits, packed_deltas)),
            _step(name("pad_class_logits"), "pad_rows", (packed_logits, *rois), (logits,)),
            _step(name("pad_box_deltas"), "pad_rows", (packed_deltas, *rois), (deltas,)),
        ]
        if index < len(refinements):
            inputs, moved = (*rois, logits, deltas, "image_sizes"), numbered("proposal_boxes", index + 1)
            steps.append(_step(name("refinement"), "refine_boxes", inputs, (moved,), refinements[index]))
    scores = "class_probabilities" if scoring else logits
    if scoring:
        steps.append(_step("scoring", "class_scores", tuple(all_logits), (scores,), scoring))
    detections = detections.replace(takes_probabilities=scoring is not None)
    inputs, results = (*rois, scores, deltas, "image_sizes"), ("boxes", "scores", "labels", "counts")
    return [*steps, _step("detections", "select_detections", inputs, results, detections)]


def _mask_steps(pooling: RoiAlignSpec, heads: int) -> list[Step]:
    logits = [numbered("mask_logits", index) for index in range(heads)]
    return [
        _step("mask_pooling", "roi_align", ("features", "boxes", "counts"), ("mask_pooled",), pooling),
        *(_step(numbered("mask_head", index), "network", ("mask_pooled",), (logits[index],)) for index in range(heads)),
        _step("pick_masks", "pick_class", (*logits, "labels", "counts"), ("masks",)),
    ]


def _keypoint_steps(pooling: RoiAlignSpec) -> list[Step]:
    return [
        _step("keypoint_pooling", "roi_align", ("features", "boxes", "counts"), ("keypoint_pooled",), pooling),
        _step("keypoint_head", "network", ("keypoint_pooled",), ("keypoint_logits",)),
        _step("pad_keypoints", "pad_rows", ("keypoint_logits", "boxes", "counts"), ("keypoints",)),
    ]


def _step(
    name: str, operation: Operation, inputs: tuple[str, ...], outputs: tuple[str, ...], spec: Record | None = None
) -> Step:
    return Step(name=name, operation=operation, spec=spec, inputs=inputs, outputs=outputs)

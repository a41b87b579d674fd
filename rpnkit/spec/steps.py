"""A model as an ordered list of steps. Every backend and tool is a loop over them."""

from collections.abc import Mapping
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import Field, model_validator

from rpnkit.errors import InputError
from rpnkit.spec.detector import DetectionSpec, RoiAlignSpec
from rpnkit.spec.proposals import ProposalSpec
from rpnkit.spec.record import Record

Entry = TypeVar("Entry")
Operation = Literal["network", "propose", "roi_align", "pad_rows", "select_detections", "pick_class"]

# The operations that have settings, and the type of those.
SPEC_TYPES: dict[str, type[Record]] = {
    "propose": ProposalSpec,
    "roi_align": RoiAlignSpec,
    "select_detections": DetectionSpec,
}
# Each of these names a list with one tensor for each level. An exported file calls them `features_0` and so on.
PER_LEVEL = ("features", "objectness", "deltas")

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
    takes_images: bool = True,
) -> tuple[Step, ...]:
    """The steps of a Faster or Mask R-CNN, as far as the specs that are given go."""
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
        rois = ("proposal_boxes", "proposal_counts")
        steps += [
            _step("box_pooling", "roi_align", ("features", *rois), ("box_pooled",), box_pooling),
            _step("box_head", "network", ("box_pooled",), ("packed_class_logits", "packed_box_deltas")),
            _step("pad_class_logits", "pad_rows", ("packed_class_logits", *rois), ("class_logits",)),
            _step("pad_box_deltas", "pad_rows", ("packed_box_deltas", *rois), ("box_deltas",)),
            _step(
                "detections",
                "select_detections",
                (*rois, "class_logits", "box_deltas", "image_sizes"),
                ("boxes", "scores", "labels", "counts"),
                detections,
            ),
        ]
    if mask_pooling:
        steps += [
            _step("mask_pooling", "roi_align", ("features", "boxes", "counts"), ("mask_pooled",), mask_pooling),
            _step("mask_head", "network", ("mask_pooled",), ("mask_logits",)),
            _step("pick_masks", "pick_class", ("mask_logits", "labels", "counts"), ("masks",)),
        ]
    return tuple(steps)


def _step(
    name: str, operation: Operation, inputs: tuple[str, ...], outputs: tuple[str, ...], spec: Record | None = None
) -> Step:
    return Step(name=name, operation=operation, spec=spec, inputs=inputs, outputs=outputs)
